#pragma once

#include <fstream>
#include <optional>
#include <string>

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

  std::optional<Line> next();

 private:
  std::ifstream file_;
  int number_ = 0;
};

}  // namespace forerun
