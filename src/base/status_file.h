#pragma once

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

namespace forerun {

// The number after `label` in one of the kernel's status files, or its first number for no label.
inline std::optional<std::size_t> read_figure(const std::filesystem::path& path,
                                              const std::string& label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  std::size_t value = 0;
  return file >> value ? std::optional(value) : std::nullopt;
}

}  // namespace forerun
