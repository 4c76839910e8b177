#pragma once

#include <optional>
#include <string>

#include "draft/draft_model.h"
#include "forerun/engine.h"

namespace forerun {

// The shape of a well-known model, by a name in any case such as "Qwen3-8B".
std::optional<DecoderSpec> find_shape(std::string name);

// A drafter with random weights in the published shape. "eagle3" has one layer and a draft vocabulary of at
// most 32,000. "dspark" has five layers, a block of 7, a Markov head of rank 256 and a confidence head.
std::unique_ptr<DraftModel> make_random_drafter(const EngineOptions& options, const Model& target,
                                                Tensors& target_tensors);

}  // namespace forerun
