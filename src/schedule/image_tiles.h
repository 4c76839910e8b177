#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <vector>

// A *tile* is the part of an image that the vision tower reads in one pass.
namespace forerun {

// Tiles with equal keys have equal pixels.
struct TileKey {
  std::array<std::uint8_t, 32> image;  // the SHA-256 of the request's cache_salt and the image's file
  int index;

  auto operator<=>(const TileKey&) const = default;
};

// The placeholders of one tile in a prompt.
struct PromptTile {
  int position;
  int count;
  TileKey key;

  int end() const { return position + count; }
  auto operator<=>(const PromptTile&) const = default;
};

struct PromptImages {
  std::vector<PromptTile> tiles;  // in the prompt's order
  // Appends a tile's RGB bytes.
  std::function<void(const TileKey& key, std::vector<std::uint8_t>& pixels)> append_pixels;
};

// The part of a tile that one prefill chunk covers.
struct PlannedTile {
  int slot;
  int position;
  int count;
  int first_row;  // of the tile's rows
  TileKey key;
};

}  // namespace forerun
