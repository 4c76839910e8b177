#pragma once

#include <memory>

#include "draft/draft_model.h"

// Drafters that are whole language models, and need no training.
namespace forerun {

// A 4-bit copy of the target. It attends to the target's KV, and writes only cells that verification
// overwrites. `config` is the target's, but for its windows.
std::unique_ptr<DraftModel> make_self_drafter(const Model& target, const ModelConfig& config,
                                              Tensors& target_tensors);
std::size_t self_drafter_bytes(const Model& target);

// Another model with the target's token ids.
std::unique_ptr<DraftModel> make_model_drafter(const Model& target, const ModelConfig& config,
                                               Tensors& tensors, Precision precision);

}  // namespace forerun
