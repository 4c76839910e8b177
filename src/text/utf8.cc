#include "text/utf8.h"

#include <utf8proc.h>

#include "base/fail.h"

namespace forerun {

bool is_valid_utf8(std::string_view text) {
  return utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                            static_cast<utf8proc_ssize_t>(text.size()), nullptr, 0, UTF8PROC_STABLE) >= 0;
}

std::u32string decode_utf8(std::string_view text) {
  std::u32string points;
  while (!text.empty()) {
    utf8proc_int32_t point = 0;
    const auto size =
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &point);
    if (size < 0) fail("a string is not valid UTF-8");
    points += static_cast<char32_t>(point);
    text.remove_prefix(size);
  }
  return points;
}

void append_utf8(std::string& text, char32_t code) {
  char bytes[kMaxCharacterBytes];
  text.append(bytes,
              utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), reinterpret_cast<uint8_t*>(bytes)));
}

}  // namespace forerun
