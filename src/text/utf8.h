#pragma once

#include <cstddef>
#include <string_view>

namespace forerun {

inline constexpr std::size_t kMaxCharacterBytes = 4;

bool is_valid_utf8(std::string_view text);

}  // namespace forerun
