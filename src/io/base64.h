#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace forerun {

// Decodes base64, which may be broken into lines, or a data URL that holds it. Nullopt if it is malformed.
std::optional<std::string> decode_base64(std::string_view text);

}  // namespace forerun
