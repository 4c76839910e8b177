#include "io/input.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/fail.h"

namespace forerun {

Input::Input(std::string name, int descriptor) : name_(std::move(name)), descriptor_(descriptor) {
  if (descriptor_ < 0) refuse(errno);
}

Input::Input(const std::filesystem::path& path)
    : Input(path.string(), ::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (std::filesystem::is_directory(path)) refuse(EISDIR);  // a folder opens, and would fail only when read
}

Input Input::standard() { return {"standard input", ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)}; }

Input::~Input() { ::close(descriptor_); }

bool Input::read_some(std::string& text) const {
  std::array<char, 1 << 16> buffer;
  for (;;) {
    const ssize_t count = ::read(descriptor_, buffer.data(), buffer.size());
    if (count >= 0) {
      text.append(buffer.data(), count);
      return count > 0;
    }
    if (errno != EINTR && errno != EAGAIN) refuse(errno);
    wait(-1);  // an inherited descriptor may be non-blocking
  }
}

std::string Input::read_all() const {
  std::string text;
  while (read_some(text)) {
  }
  return text;
}

bool Input::wait(int milliseconds) const {
  pollfd wanted{.fd = descriptor_, .events = POLLIN};
  return ::poll(&wanted, 1, milliseconds) > 0;
}

void Input::refuse(int error) const { fail("cannot read {}: {}", name_, std::strerror(error)); }

}  // namespace forerun
