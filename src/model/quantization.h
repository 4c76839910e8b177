#pragma once

#include <string>

#include "io/fields.h"

namespace forerun {

// The tensors say which layers are quantised, and how. Returns whether 8-bit layers leave their inputs as
// they are.
bool read_quantization(const Fields& quantization, const std::string& source);

}  // namespace forerun
