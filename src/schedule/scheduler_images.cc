// The scheduler's share of work for the vision tower.
#include <algorithm>

#include "schedule/chunk_room.h"

namespace forerun {
namespace {

// The number of rounds over which the tower's pass is spread, so that other requests and cancels need not
// wait for its end.
int slices_of(const PromptTile& tile, const ImageLimits& limits) {
  constexpr int kAttentionRows = 2048;  // at about this size, attention costs as much as the matmuls
  return tile.rows() / limits.slice_rows * (1 + tile.rows() / kAttentionRows);
}

}  // namespace

// Goes on with a tile that takes several rounds, or drops it if no prompt needs it any more.
void Scheduler::plan_next_slice(ImagePlan& plan) {
  if (!sliced_) return;
  const TileKey key = sliced_->key;
  const bool is_needed = std::ranges::any_of(running_, [&](const Entry& entry) {
    const auto ahead = tiles_between(entry.request.images.tiles, entry.planned(), entry.length());
    return entry.prefill_left > 0 && std::ranges::count(ahead, key, &PromptTile::key) > 0;
  });
  if (is_needed) {
    plan.slice = {++sliced_->slice.index, sliced_->slice.count};
  } else {
    tiles_.erase(key);
  }
  if (!is_needed || plan.slice.is_last()) sliced_.reset();
}

// Plans the images in the prompt's next `rows` tokens, and returns the rows of its chunk. The chunk ends
// before a tile that has to wait, and runs on to the end of a bidirectional one.
int Scheduler::add_images(Entry& entry, int rows, ChunkRoom& room, ImagePlan& plan) {
  const int first = entry.planned();
  int end = first + rows;
  // A tile takes at least as long as a chunk of text. So while others decode, each prompt gets at most one
  // tile a round, and only the oldest may add one to a round that has one.
  const bool is_paced = chunks_ && room.decoding.rows > 0;
  bool may_encode = plan.slice.count == 0 && (!is_paced || &entry == oldest_prompt() || plan.tiles.empty());
  for (const PromptTile& tile : tiles_between(entry.request.images.tiles, first, end)) {
    const int start = std::max(tile.position, first);
    const std::vector<int>* cached = tiles_.find(tile.key);
    if (cached == nullptr && may_encode) {
      cached = add_tile(entry, tile, room, plan);
      may_encode = !is_paced;
    }
    if (cached == nullptr || (sliced_ && sliced_->key == tile.key)) return start - first;
    if (limits_.images.is_bidirectional) end = std::max(end, tile.end());
    const int stop = std::min(tile.end(), end);
    room.tiles.push_back(tile);
    plan.runs.push_back({entry.slot, start, stop - start, static_cast<int>(plan.sources.size())});
    for (int position = start; position < stop; ++position) {
      const int row = tile.row_at(position);
      plan.sources.push_back(row >= 0 ? (*cached)[row] : -1);
    }
  }
  return end - first;
}

// Schedules a tile for encoding, and returns its rows in the cache. Returns null if it must wait for room or
// for its pixels. The round's tiles and those that prompts are in the middle of stay cached. Room is also
// kept for the oldest prompt's next tile, so that smaller ones cannot starve it.
const std::vector<int>* Scheduler::add_tile(Entry& entry, const PromptTile& tile, const ChunkRoom& room,
                                            ImagePlan& plan) {
  const Entry* oldest = oldest_prompt();
  std::vector<PromptTile> needed = room.tiles;
  needed.push_back(tile);
  for (const Entry& other : running_) {
    const auto ahead = tiles_between(other.request.images.tiles, other.planned(), other.length());
    if (other.prefill_left == 0 || ahead.empty()) continue;
    if (&other == oldest || (ahead[0].position < other.planned() && tiles_.find(ahead[0].key) != nullptr))
      needed.push_back(ahead[0]);
  }
  const bool may_wait = room.decoding.rows == 0 && room.used == 0;  // the round has no other work
  if (!tiles_.holds(needed) || !entry.request.images.append_pixels(tile.key, may_wait, plan.pixels))
    return nullptr;
  const std::vector<int>& rows = tiles_.add(tile, needed);
  plan.tiles.push_back(tile);
  plan.targets.insert(plan.targets.end(), rows.begin(), rows.end());
  if (const int slices = slices_of(tile, limits_.images); slices > 1) {
    plan.slice = {0, slices};
    sliced_ = {tile.key, plan.slice};
  }
  return &rows;
}

}  // namespace forerun
