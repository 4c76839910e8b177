#pragma once

#include <optional>
#include <string>

#include "model/config.h"

namespace forerun {

// The shape of a well-known model, by a name in any case such as "Qwen3-8B".
std::optional<ModelConfig> find_shape(std::string name);

}  // namespace forerun
