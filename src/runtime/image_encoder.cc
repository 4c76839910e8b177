#include "runtime/image_encoder.h"

#include <algorithm>

namespace forerun {
namespace {

constexpr int kKeptRows = 16384;

}  // namespace

ImageEncoder::Memory::Memory(Arena& arena, const VisionTower& tower, int prefill_chunk)
    : tower(arena, tower),
      kept(arena.matrix(DType::kF32, round_up(kKeptRows, tower.config().rows()), tower.config().text_hidden)),
      round{arena.span<ImageRun>(prefill_chunk), arena.matrix(DType::kF32, prefill_chunk, kept.cols)} {}

ImageEncoder::ImageEncoder(const VisionTower& tower, const Memory& memory)
    : tower_(tower), memory_(memory), kept_(memory.kept.rows / tower.config().rows()) {}

Matrix ImageEncoder::rows_of(const TileKey& key, std::span<const std::uint8_t> pixels) {
  const auto found = std::ranges::find(kept_, std::optional(key), &Kept::key);
  const auto entry = found != kept_.end() ? found : std::ranges::min_element(kept_, {}, &Kept::last_use);
  const int count = tower_.config().rows();
  const Matrix rows = memory_.kept.from(static_cast<int>(entry - kept_.begin()) * count).first(count);
  if (found == kept_.end()) tower_.encode(pixels, memory_.tower, rows);
  *entry = {key, ++uses_};
  return rows;
}

ImageRows ImageEncoder::encode(const StepPlan& plan) {
  const std::size_t bytes = tower_.config().tile_bytes();
  const ImageRows& round = memory_.round;
  std::vector<ImageRun> runs;
  int filled = 0;
  for (const PlannedTile& tile : plan.tiles) {
    const Matrix rows = rows_of(tile.key, std::span(plan.tile_pixels).subspan(runs.size() * bytes, bytes));
    tower_.backend().enqueue(CopyRowsOp{rows.from(tile.first_row).first(tile.count),
                                        round.features.from(filled).first(tile.count)});
    runs.push_back({tile.slot, tile.position, tile.count, filled});
    filled += tile.count;
  }
  upload(tower_.backend(), round.runs, runs);
  return {round.runs.first(static_cast<int>(runs.size())), round.features};
}

}  // namespace forerun
