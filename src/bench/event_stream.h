#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "base/fail.h"
#include "io/files.h"

namespace forerun {

// An incremental parser for server-sent events, as the HTML standard defines them.
class EventStream {
 public:
  // Calls `take(type, data)` for each event that the piece completes. The type is empty if it has none.
  void feed(std::string_view piece, const auto& take) {
    while (!piece.empty()) {
      if (after_return_ && piece.front() == '\n') piece.remove_prefix(1);
      const auto end = std::ranges::find_if(piece, [](char c) { return c == '\n' || c == '\r'; });
      line_.append(piece.begin(), end);
      if (line_.size() + data_.size() > kLongestEvent)
        fail("an event is longer than {} bytes", kLongestEvent);
      after_return_ = end != piece.end() && *end == '\r';
      if (end == piece.end()) return;
      piece = {end + 1, piece.end()};
      end_line(take);
    }
  }

 private:
  static constexpr std::size_t kLongestEvent = 16 << 20;  // bounds the memory that a broken server costs

  void end_line(const auto& take) {
    std::string_view line = line_;
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    if (line.empty()) {
      if (data_.size() > 1) take(std::string_view(type_), std::string_view(data_).substr(1));
      type_.clear();
      data_.clear();
    }
    const std::string_view field = line.substr(0, line.find(':'));  // empty for a comment
    std::string_view value = line.substr(std::min(field.size() + 1, line.size()));
    if (value.starts_with(' ')) value.remove_prefix(1);
    if (field == "event") type_ = value;
    if (field == "data") data_.append("\n").append(value);
    line_.clear();
  }

  std::string line_;
  std::string type_;
  std::string data_;           // each line with a newline before it
  bool after_return_ = false;  // the last byte was CR, so an LF that follows is skipped
};

}  // namespace forerun
