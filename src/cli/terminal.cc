#include "cli/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/fail.h"
#include "base/host_memory.h"
#include "base/notices.h"
#include "cli/log.h"

namespace forerun::cli {
namespace {

int terminal_columns() {
  winsize size{};
  ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
  return size.ws_col > 0 ? size.ws_col : 80;
}

// The line stays short of the last column, since a line that wraps cannot be redrawn.
std::string progress_line(const std::string& file, double share, double total, double rate) {
  constexpr int kFigures = sizeof(" [] 100% of 100.0 GB, 1000 MB/s") - 1;
  constexpr int kWidest = 24;
  const int columns = terminal_columns() - 1;
  const int room = std::max(columns - kFigures, 0);
  const int name = std::min(kWidest, room * 2 / 3);
  const int bar = std::min(kWidest, room - name);
  const std::string line = fmt::format("{:<{}.{}} [{:<{}}] {:>3.0f}% of {}, {}/s", file, name, name,
                                       std::string(static_cast<int>(share * bar), '#'), bar, 100 * share,
                                       format_bytes(total), format_bytes(rate));
  return fmt::format("{:.{}}", line, columns);
}

}  // namespace

void emit(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    fail("cannot write to standard output: {}", std::strerror(errno));
}

void DownloadBar::operator()(const std::string& file, std::uint64_t done, std::uint64_t total) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const bool fresh = file != file_;
  if (fresh) {
    *this = {};
    file_ = file;
    resumed_at_ = done;
    if (!terminal)
      print_line(fmt::format("downloading {} ({})", file, format_bytes(static_cast<double>(total))));
  }
  if (!terminal || complete_ || (!fresh && done < total && since_drawn_.seconds() < 0.1)) return;
  complete_ = done >= total;
  since_drawn_ = {};
  const double share = complete_ ? 1 : static_cast<double>(done) / static_cast<double>(total);
  const double rate =
      done > resumed_at_ ? static_cast<double>(done - resumed_at_) / since_start_.seconds() : 0;
  write_log(fmt::format("\r{}\x1b[K{}",
                        progress_line(printable(file), share, static_cast<double>(total), rate),
                        complete_ ? "\n" : ""));
}

}  // namespace forerun::cli
