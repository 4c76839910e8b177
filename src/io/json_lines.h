#pragma once

#include <optional>
#include <string>

#include "io/input.h"

namespace forerun {

// Reads a JSON Lines file as it goes, skipping blank lines.
class JsonLines {
 public:
  struct Line {
    int number;  // from 1, blank lines included
    std::string text;
  };

  // "-" is standard input.
  explicit JsonLines(const std::string& path);

  // Waits for a line. Nothing at the end.
  std::optional<Line> next() { return take(true); }
  // Nothing unless a whole line has arrived.
  std::optional<Line> next_if_ready() { return take(false); }

 private:
  std::optional<Line> take(bool wait);

  Input input_;
  std::string buffer_;
  std::size_t start_ = 0;     // of the next line in the buffer
  std::size_t searched_ = 0;  // there is no newline from start_ up to here
  bool ended_ = false;
  int number_ = 0;
};

}  // namespace forerun
