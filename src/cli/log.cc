#include "cli/log.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <mutex>
#include <utility>

#include "base/notices.h"

namespace forerun::cli {

void guard_standard_streams() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Reopen closed streams, or the next file or socket would get the stream's descriptor, and its output.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

void write_log(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

void print_line(std::string_view message) { write_log(fmt::format("forerun: {}\n", printable(message))); }

void print_notice(const std::string& message) { print_line("note: " + message); }

void print_notice_without_waiting(const std::string& message) {
  static std::mutex mutex;
  static long dropped = 0;
  const std::scoped_lock lock(mutex);
  if (pollfd log{.fd = STDERR_FILENO, .events = POLLOUT}; ::poll(&log, 1, 0) == 0) {
    ++dropped;
    return;
  }
  if (dropped == 0) return print_notice(message);
  print_notice(
      fmt::format("{} (the log was too full for {} earlier notices)", message, std::exchange(dropped, 0)));
}

}  // namespace forerun::cli
