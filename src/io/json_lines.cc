#include "io/json_lines.h"

#include <cerrno>
#include <cstring>

#include "base/fail.h"

namespace forerun {

JsonLines::JsonLines(const std::string& path) : file_(path == "-" ? "/dev/stdin" : path, std::ios::binary) {
  if (file_.is_open()) file_.peek();  // a folder opens, and fails only when read
  if (file_.fail()) fail("cannot read {}: {}", path, std::strerror(errno));
}

std::optional<JsonLines::Line> JsonLines::next() {
  for (std::string text; std::getline(file_, text);) {
    ++number_;
    if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
    if (text.find_first_not_of(" \t\r") != std::string::npos) return Line{number_, std::move(text)};
  }
  return std::nullopt;
}

}  // namespace forerun
