#pragma once

#include <cstdint>

namespace forerun {

// An id in the model's vocabulary.
using Token = std::int32_t;

}  // namespace forerun
