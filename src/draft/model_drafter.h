#pragma once

#include "draft/draft_model.h"

// Drafters that are whole language models, and need no training.
namespace forerun {

// A copy of the target in fewer bits. It attends to the target's KV, and writes only cells that verification
// overwrites.
std::unique_ptr<DraftModel> make_self_drafter(const Model& target, Tensors& target_tensors,
                                              const DraftOptions& options);
std::size_t self_drafter_bytes(const Model& target, Precision precision);  // an estimate, before it is loaded

// Another model with the target's token ids.
std::unique_ptr<DraftModel> make_model_drafter(const Model& target, const DecoderSpec& spec, Tensors& tensors,
                                               const DraftOptions& options);

}  // namespace forerun
