#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

// A *tile* is the part of an image that the vision tower reads in one pass.
namespace forerun {

constexpr int kMaxImages = 4096;  // in one prompt

// Tiles with equal keys have equal pixels.
struct TileKey {
  std::array<std::uint8_t, 32> image;  // the SHA-256 of the request's cache_salt and the image's file
  int index;

  auto operator<=>(const TileKey&) const = default;
};

// The placeholders of one tile in a prompt, line by line.
struct PromptTile {
  int position;
  int lines;
  int columns;
  bool has_line_breaks;  // a text token stands between two lines
  TileKey key;

  int rows() const { return lines * columns; }
  int end() const { return position + rows() + (has_line_breaks ? lines - 1 : 0); }
  // The tower's row for a position of the prompt, or -1 for a line break.
  int row_at(int at) const {
    const int stride = columns + (has_line_breaks ? 1 : 0);
    const int column = (at - position) % stride;
    return column < columns ? (at - position) / stride * columns + column : -1;
  }
  auto operator<=>(const PromptTile&) const = default;
};

// Those of a prompt's tiles that overlap the positions from `first` to below `end`.
inline std::span<const PromptTile> tiles_between(std::span<const PromptTile> tiles, int first, int end) {
  const auto begin = std::ranges::upper_bound(tiles, first, {}, &PromptTile::end);
  return {begin, std::ranges::lower_bound(begin, tiles.end(), end, {}, &PromptTile::position)};
}

struct PromptImages {
  std::vector<PromptTile> tiles;  // in the prompt's order
  // Appends a tile's RGB bytes. If its file must be decoded again, that starts on another thread, and without
  // `may_wait` the call returns false until it is done.
  std::function<bool(const TileKey& key, bool may_wait, std::vector<std::uint8_t>& pixels)> append_pixels;
};

}  // namespace forerun
