#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace forerun {

struct PictureSize {
  int height = 0;
  int width = 0;

  std::size_t pixels() const { return static_cast<std::size_t>(height) * width; }
  bool operator==(const PictureSize&) const = default;
};

struct Picture {
  PictureSize size;
  std::vector<std::uint8_t> rgb;  // [height, width, 3]
};

}  // namespace forerun
