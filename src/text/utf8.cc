#include "text/utf8.h"

#include <utf8proc.h>

namespace forerun {

bool is_valid_utf8(std::string_view text) {
  return utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                            static_cast<utf8proc_ssize_t>(text.size()), nullptr, 0, UTF8PROC_STABLE) >= 0;
}

}  // namespace forerun
