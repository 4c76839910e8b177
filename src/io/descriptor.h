#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace forerun {

// An open file. Every failure throws an Error that names it.
class Descriptor {
 public:
  // `flags` are those of open(2).
  Descriptor(std::filesystem::path path, int flags);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const { return state().size; }
  bool has_changed() const { return state() != first_state_; }  // since it was opened

  // Fills all of `out`. Threads may read at once.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  void write(std::uint64_t offset, std::span<const std::byte> data) const;
  void resize(std::uint64_t size) const;  // what it adds is a hole

  // Returns once what was written would survive a power cut.
  void sync() const;

  // Takes the exclusive flock(2), until the file is closed. False if another holds it or the file was
  // deleted.
  bool try_lock() const;

 private:
  struct State {
    std::int64_t size;
    std::int64_t seconds;  // of the last write
    std::int64_t nanoseconds;

    bool operator==(const State&) const = default;
  };

  State state() const;

  std::filesystem::path path_;
  int number_;
  State first_state_{};
};

}  // namespace forerun
