#include "io/json_lines.h"

#include <utility>

namespace forerun {

JsonLines::JsonLines(const std::string& path) : input_(path == "-" ? Input::standard() : Input(path)) {}

std::optional<JsonLines::Line> JsonLines::take(bool wait) {
  for (;;) {
    const std::size_t end = buffer_.find('\n', searched_);
    if (end == std::string::npos) {
      buffer_.erase(0, std::exchange(start_, 0));
      searched_ = buffer_.size();
      if (ended_ || (!wait && !input_.ready())) return std::nullopt;
      ended_ = !input_.read_some(buffer_);
      if (ended_) buffer_ += '\n';  // the last line may lack its own
      continue;
    }
    std::string text = buffer_.substr(start_, end - start_);
    start_ = searched_ = end + 1;
    ++number_;
    if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
    if (text.find_first_not_of(" \t\r") != std::string::npos) return Line{number_, std::move(text)};
  }
}

}  // namespace forerun
