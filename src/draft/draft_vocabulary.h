#pragma once

#include <memory>

#include "model/model.h"
#include "model/weight_loader.h"

namespace forerun {

// A trained drafter's embedding and head: its own, or the target's.
struct DraftVocabulary {
  std::shared_ptr<Weight> embedding;
  std::shared_ptr<Weight> head;
  std::shared_ptr<Weight> thin_head;  // see BackendTraits::thin_head_bytes; may be null
  DeviceSpan<Token> tokens;           // the target's id for each column of the logits
  int stored_columns = 0;             // in the drafter's files, which may have more padding

  // `target_tensors` are read if the drafter needs a head of its own making: fewer rows of the target's, or
  // fewer bits.
  void load(WeightLoader& loader, Tensors& tensors, const ModelConfig& shape, const Model& target,
            Tensors& target_tensors, Arena& vectors, const std::string& head_module = "lm_head");

  const Weight& head_for(int rows) const { return thin_head && rows <= kThinRows ? *thin_head : *head; }

 private:
  static constexpr int kThinRows = 8;
};

// Refuses a drafter that takes something of the target's and has another width.
void require_targets_width(const ModelConfig& shape, const Model& target, const char* borrowed);

}  // namespace forerun
