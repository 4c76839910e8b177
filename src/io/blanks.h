#pragma once

#include <algorithm>
#include <string_view>

namespace forerun {

inline constexpr std::string_view kBlanks = " \t\r\n";  // JSON's white space

inline bool is_among(char byte, std::string_view bytes) { return bytes.find(byte) != std::string_view::npos; }
inline bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

inline std::string_view trimmed(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(kBlanks) + 1);
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}

}  // namespace forerun
