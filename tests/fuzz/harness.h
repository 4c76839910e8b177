#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "base/check.h"
#include "forerun/error.h"

namespace forerun::fuzz {

// Runs `action`, and returns false if it throws Error. Any other exception escapes, and is a finding.
template <class Action>
bool accepts(const Action& action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

// A temporary folder, for the parsers that read only files.
class Folder {
 public:
  explicit Folder(std::string_view name)
      : path_(std::filesystem::temp_directory_path() / fmt::format("forerun-fuzz-{}-{}", getpid(), name)) {
    FORERUN_CHECK(std::filesystem::create_directory(path_));
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code error;
    std::filesystem::remove_all(path_, error);
  }

  const std::filesystem::path& path() const { return path_; }

  std::filesystem::path write(std::string_view name, std::string_view content) const {
    std::filesystem::path file = path_ / name;
    std::filesystem::remove(file);  // ext4 waits for the disk when a file is truncated and written again
    std::ofstream stream(file, std::ios::binary);
    FORERUN_CHECK(stream << content << std::flush);
    return file;
  }

 private:
  std::filesystem::path path_;
};

inline std::string_view as_text(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// The bytes of a number, little-endian.
template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

}  // namespace forerun::fuzz
