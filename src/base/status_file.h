#pragma once

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

namespace forerun {

// Reads the number after `label` in a /proc or /sys file, or the file's first number if `label` is empty.
inline std::optional<std::size_t> read_figure(const std::filesystem::path& path,
                                              const std::string& label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  std::size_t value = 0;
  return file >> value ? std::optional(value) : std::nullopt;
}

}  // namespace forerun
