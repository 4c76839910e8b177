#include "io/descriptor.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

namespace forerun {

Descriptor::Descriptor(std::filesystem::path path, int flags, int mode)
    : path_(std::move(path)), number_(::open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (number_ < 0) fail("cannot open {}: {}", path_.string(), std::strerror(errno));
  first_state_ = state();
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : path_(std::move(other.path_)),
      number_(std::exchange(other.number_, -1)),
      first_state_(other.first_state_) {}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

Descriptor::State Descriptor::state() const {
  struct stat status{};
  if (::fstat(number_, &status) != 0) fail("cannot read {}: {}", path_.string(), std::strerror(errno));
  return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void Descriptor::read(std::uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(number_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read {}: {}", path_.string(), std::strerror(errno));
    if (count == 0) fail("{} has shrunk since it was opened; leave it alone while it loads", path_.string());
    offset += count;
    out = out.subspan(count);
  }
}

std::string Descriptor::read_string(std::uint64_t offset, std::size_t length) const {
  std::string text(length, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void Descriptor::write(std::uint64_t offset, std::span<const std::byte> data) const {
  while (!data.empty()) {
    const ssize_t count = ::pwrite(number_, data.data(), data.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
    offset += count;
    data = data.subspan(count);
  }
}

void Descriptor::resize(std::uint64_t size) const {
  if (::ftruncate(number_, static_cast<off_t>(size)) != 0)
    fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

void Descriptor::sync() const {
  if (::fsync(number_) != 0) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

bool Descriptor::try_lock() const {
  if (::flock(number_, LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return false;
    fail("cannot lock {}: {}", path_.string(), std::strerror(errno));
  }
  struct stat status{};
  return ::fstat(number_, &status) == 0 && status.st_nlink > 0;
}

}  // namespace forerun
