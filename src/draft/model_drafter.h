#pragma once

#include <memory>

#include "draft/draft_model.h"

// Drafters that are whole language models, and need no training.
namespace forerun {

// A copy of the target in fewer bits. It attends to the target's KV, and writes only cells that verification
// overwrites. `config` is the target's, but for its windows.
std::unique_ptr<DraftModel> make_self_drafter(const Model& target, const ModelConfig& config,
                                              Tensors& target_tensors,
                                              Precision precision = Precision::kInt4);
std::size_t self_drafter_bytes(const Model& target, Precision precision);

// Another model with the target's token ids.
std::unique_ptr<DraftModel> make_model_drafter(const Model& target, const ModelConfig& config,
                                               Tensors& tensors, Precision precision);

}  // namespace forerun
