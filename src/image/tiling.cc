#include "image/tiling.h"

#include <algorithm>

namespace forerun {
namespace {

// Scales the longer edge to `longer`, and raises the shorter one to a multiple of `unit`. The arithmetic is
// that of transformers, since a rounding error can change the number of tiles.
PictureSize scaled(PictureSize size, int longer, int unit) {
  const double ratio = static_cast<double>(size.width) / size.height;
  const bool is_wide = size.width >= size.height;
  const auto truncated = static_cast<int>(is_wide ? longer / ratio : longer * ratio);
  const int shorter = std::max((truncated + unit - 1) / unit * unit, 1);
  return is_wide ? PictureSize{shorter, longer} : PictureSize{longer, shorter};
}

}  // namespace

PictureSize Tiling::grid_of(PictureSize picture) const {
  const auto tiles_in = [&](int edge) { return (edge + tile - 1) / tile; };
  const PictureSize first = scaled(picture, longest_edge, 2);
  const PictureSize whole = scaled(first, tiles_in(std::max(first.height, first.width)) * tile, tile);
  const PictureSize grid{tiles_in(whole.height), tiles_in(whole.width)};
  return splits && grid.pixels() > 1 ? grid : PictureSize{};
}

std::vector<Picture> Tiling::cut(const Picture& picture) const {
  const PictureSize grid = grid_of(picture.size);
  Picture resized = resize(picture, scaled(picture.size, longest_edge, 2), filter);
  if (grid.pixels() > 0) resized = resize(resized, {grid.height * tile, grid.width * tile}, filter);
  std::vector<Picture> tiles(grid.pixels(), {{tile, tile}});
  const std::ptrdiff_t line = std::ptrdiff_t{3} * tile;
  for (int index = 0; index < grid.height * grid.width; ++index) {
    for (int y = 0; y < tile; ++y) {
      const auto start =
          resized.rgb.begin() + ((index / grid.width * tile + y) * grid.width + index % grid.width) * line;
      tiles[index].rgb.insert(tiles[index].rgb.end(), start, start + line);
    }
  }
  tiles.push_back(resize(resized, {tile, tile}, filter));
  return tiles;
}

}  // namespace forerun
