#pragma once

#include <memory>

#include "models/model.h"
#include "layers/weight_loader.h"

namespace forerun {

// A trained drafter's embedding and head: its own, or the target's.
struct DraftVocabulary {
  std::shared_ptr<Weight> embedding;
  std::shared_ptr<Weight> head;
  DeviceSpan<Token> tokens;  // the target's id for each column of the logits
  int stored_columns = 0;    // in the drafter's files, which may have more padding

  // `target_tensors` are read if the drafter needs a head of its own making: fewer rows of the target's, or
  // fewer bits.
  void load(WeightLoader& loader, Tensors& tensors, const ModelConfig& shape, const Model& target,
            Tensors& target_tensors, Arena& vectors, const std::string& head_module = "lm_head");
};

// Refuses a drafter that takes something of the target's and has another width.
void require_targets_width(const ModelConfig& shape, const Model& target, const char* borrowed);

}  // namespace forerun
