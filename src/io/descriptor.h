#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "base/fail.h"

namespace forerun {

// An open file descriptor. Every failure throws an Error that names the file.
class Descriptor {
 public:
  // `flags` and `mode` are those of open(2).
  Descriptor(std::filesystem::path path, int flags, int mode = 0666);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  const std::filesystem::path& path() const { return path_; }
  int number() const { return number_; }
  std::uint64_t size() const { return state().size; }
  bool has_changed() const { return state() != first_state_; }  // size or mtime, since it was opened

  // Fills all of `out`. Thread-safe.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  std::string read_string(std::uint64_t offset, std::size_t length) const;
  void write(std::uint64_t offset, std::span<const std::byte> data) const;
  void resize(std::uint64_t size) const;  // growing leaves a sparse hole

  void sync() const;

  // Takes an exclusive flock(2) until the file is closed. False if it is locked elsewhere or was deleted.
  bool try_lock() const;

 private:
  struct State {
    std::int64_t size;
    std::int64_t seconds;  // mtime
    std::int64_t nanoseconds;

    bool operator==(const State&) const = default;
  };

  State state() const;

  std::filesystem::path path_;
  int number_;
  State first_state_{};
};

// Refuses a file of weights, and says what to delete before downloading it again.
template <class... Args>
[[noreturn]] void damaged(const std::filesystem::path& path, fmt::format_string<Args...> reason,
                          Args&&... args) {
  // In a Hugging Face cache the file is a link, and a download would link the same blob again.
  std::error_code error;
  const std::filesystem::path culprit = is_symlink(path, error) ? canonical(path, error) : "it";
  fail("{} is damaged: {}; delete {} and download it again", path.string(),
       fmt::format(reason, std::forward<Args>(args)...), culprit.string());
}

}  // namespace forerun
