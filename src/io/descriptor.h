#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace forerun {

// An open file descriptor. Every failure throws an Error that names the file.
class Descriptor {
 public:
  // `flags` are those of open(2).
  Descriptor(std::filesystem::path path, int flags);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const { return state().size; }
  bool has_changed() const { return state() != first_state_; }  // size or mtime, since it was opened

  // Fills all of `out`. Thread-safe.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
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

}  // namespace forerun
