#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

namespace forerun {

inline constexpr std::size_t kMaxCharacterBytes = 4;

inline bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }
inline std::size_t count_characters(std::string_view bytes) {
  return bytes.size() - std::ranges::count_if(bytes, is_continuation_byte);
}

bool is_valid_utf8(std::string_view text);
std::u32string decode_utf8(std::string_view text);  // throws if it is not valid
void append_utf8(std::string& text, char32_t code);

}  // namespace forerun
