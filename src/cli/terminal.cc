#include "cli/terminal.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/fail.h"
#include "base/host_memory.h"

namespace forerun::cli {

void emit(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void print_notice(const std::string& message) { fmt::print(stderr, "forerun: note: {}\n", message); }

void DownloadBar::operator()(const std::string& file, std::uint64_t done, std::uint64_t total) {
  constexpr int kWidth = 24;
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const bool fresh = file != file_;
  if (fresh) {
    *this = {};
    file_ = file;
    resumed_at_ = done;
    if (!terminal)
      fmt::print(stderr, "forerun: downloading {} ({})\n", file, format_bytes(static_cast<double>(total)));
  }
  if (!terminal || complete_ || (!fresh && done < total && since_drawn_.seconds() < 0.1)) return;
  complete_ = done >= total;
  since_drawn_ = {};
  const double share = complete_ ? 1 : static_cast<double>(done) / static_cast<double>(total);
  const double rate =
      done > resumed_at_ ? static_cast<double>(done - resumed_at_) / since_start_.seconds() : 0;
  fmt::print(stderr, "\r{:<24.24} [{:<{}}] {:>3.0f}% of {}, {}/s\x1b[K{}", file,
             std::string(static_cast<int>(share * kWidth), '#'), kWidth, 100 * share,
             format_bytes(static_cast<double>(total)), format_bytes(rate), complete_ ? "\n" : "");
}

}  // namespace forerun::cli
