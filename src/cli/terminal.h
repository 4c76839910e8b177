#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/stopwatch.h"

namespace forerun::cli {

// Writes to standard output at once. Throws if it cannot, so that no answer is lost unnoticed.
void emit(std::string_view text);

// Shows download progress on standard error: a bar on a terminal, and otherwise a line for each file.
class DownloadBar {
 public:
  void operator()(const std::string& file, std::uint64_t done, std::uint64_t total);

 private:
  std::string file_;
  bool complete_ = false;
  std::uint64_t resumed_at_ = 0;
  Stopwatch since_start_;
  Stopwatch since_drawn_;
};

}  // namespace forerun::cli
