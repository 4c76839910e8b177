#include "schedule/tile_cache.h"

#include <numeric>
#include <set>

namespace forerun {

TileCache::TileCache(int rows) : capacity_(rows), free_(rows) { std::iota(free_.begin(), free_.end(), 0); }

const std::vector<int>* TileCache::find(const TileKey& key) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return nullptr;
  found->second.last_use = ++uses_;
  return &found->second.rows;
}

bool TileCache::holds(std::span<const PromptTile> tiles) const {
  std::set<TileKey> seen;
  std::int64_t rows = 0;
  for (const PromptTile& tile : tiles) rows += seen.insert(tile.key).second ? tile.rows() : 0;
  return rows <= capacity_;
}

const std::vector<int>& TileCache::add(const PromptTile& tile, std::span<const PromptTile> needed) {
  for (const PromptTile& other : needed) find(other.key);  // so that all the rest are evicted first
  while (std::ssize(free_) < tile.rows()) {
    const auto oldest =
        std::ranges::min_element(entries_, {}, [](const auto& own) { return own.second.last_use; });
    erase(oldest->first);
  }
  Entry& entry = entries_[tile.key] = {{free_.end() - tile.rows(), free_.end()}, ++uses_};
  free_.resize(free_.size() - tile.rows());
  return entry.rows;
}

void TileCache::erase(const TileKey& key) {
  std::ranges::copy(entries_.extract(key).mapped().rows, std::back_inserter(free_));
}

}  // namespace forerun
