#pragma once

#include <optional>
#include <string>

#include "draft/eagle_model.h"

namespace forerun {

// The shape of a well-known model, by a name in any case such as "Qwen3-8B".
std::optional<ModelConfig> find_shape(std::string name);

// With random weights in the published shape: one layer like the target's, and at most 32,000 draft tokens.
std::unique_ptr<EagleModel> make_random_eagle(const Model& target, Tensors& target_tensors);

}  // namespace forerun
