#pragma once

#include <string_view>

namespace forerun {

// The chat template for a `model_type` whose repositories have none. Empty if Forerun has none either.
std::string_view builtin_template(std::string_view model_type);

}  // namespace forerun
