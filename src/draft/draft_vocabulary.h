#pragma once

#include <string>

#include "models/model.h"

namespace forerun {

// A trained drafter's embedding and head: its own, or the target's.
struct DraftVocabulary {
  WeightPtr embedding;
  WeightPtr head;
  DeviceSpan<Token> tokens;  // the target's id for each column of the logits
  int stored_columns = 0;    // in the drafter's files, which may have more padding

  // `target_tensors` are read if the drafter needs its own copy of the target's head, with fewer rows or
  // bits.
  void load(WeightLoader& loader, const DecoderConfig& config, const Model& target, Tensors& target_tensors,
            const std::string& head_module = "lm_head");
};

// Refuses a drafter whose hidden size is not the target's. `borrowed` names what it takes from the target.
void require_targets_width(const DecoderConfig& config, const Model& target, const char* borrowed);

}  // namespace forerun
