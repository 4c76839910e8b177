#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "schedule/image_tiles.h"

namespace forerun {

// LRU allocator of the device's rows of image features. A tile stays until its rows are needed, so the tower
// does not read it again for the next chunk, after a preemption, or under another prefix.
class TileCache {
 public:
  explicit TileCache(int rows);

  // The tile's rows, or null if it is not cached.
  const std::vector<int>* find(const TileKey& key);
  // Whether all these tiles fit at once. The list may repeat a tile.
  bool holds(std::span<const PromptTile> tiles) const;
  // Allocates rows for a tile, and evicts none of `needed`. holds() must be true for all of them together.
  const std::vector<int>& add(const PromptTile& tile, std::span<const PromptTile> needed);
  void erase(const TileKey& key);

 private:
  struct Entry {
    std::vector<int> rows;
    std::int64_t last_use;
  };

  int capacity_;
  std::vector<int> free_;
  std::map<TileKey, Entry> entries_;
  std::int64_t uses_ = 0;
};

}  // namespace forerun
