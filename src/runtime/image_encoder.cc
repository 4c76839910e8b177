#include "runtime/image_encoder.h"

namespace forerun {

ImageEncoder::ImageEncoder(Arena& arena, const VisionTower& tower, const Limits& limits)
    : tower_(tower),
      memory_(arena, tower, limits.images.tile_rows),
      rows_{arena.span<ImageRun>(limits.max_prefill_rows()), arena.span<int>(limits.max_prefill_rows()),
            arena.matrix(tower.backend().traits().activations, limits.images.cached_rows,
                         tower.config().feature_width())} {
  if (tower.config().input.has_grids)
    grids_ = {arena.span<int>(limits.max_batch), arena.table<ImageGrid>(limits.max_batch, kMaxImages)};
}

void ImageEncoder::admit(int slot, std::span<const PromptTile> tiles) const {
  if (grids_.counts.size == 0) return;
  std::vector<ImageGrid> grids;
  for (const PromptTile& tile : tiles) {
    const int lag = grids.empty() ? 0 : grids.back().end_index() - grids.back().end_position();
    grids.push_back({tile.position, tile.position - lag, tile.lines, tile.columns});
  }
  const auto count = static_cast<int>(grids.size());
  tower_.backend().upload(grids_.counts.data + slot, &count, sizeof count);
  upload(tower_.backend(), grids_.grids[slot], grids);
}

ImageRows ImageEncoder::encode(const ImagePlan& plan) {
  std::span pixels(plan.pixels);
  std::span targets(plan.targets);
  const int unit = tower_.config().square_edge();
  for (const PromptTile& tile : plan.tiles) {
    const PictureSize size{tile.lines * unit, tile.columns * unit};
    const auto run = [&] {
      tower_.encode(size, pixels.first(3 * size.pixels()), targets.first(tile.rows()), rows_.features,
                    memory_);
    };
    if (plan.slice.count > 0 && &tile == &plan.tiles.back()) {
      sliced_ops_ = tower_.stack().record(run);
    } else {
      run();
    }
    pixels = pixels.subspan(3 * size.pixels());
    targets = targets.subspan(tile.rows());
  }
  if (const auto [index, count] = plan.slice; count > 0) {
    const std::size_t ops = sliced_ops_.size();
    for (std::size_t i = ops * index / count; i < ops * (index + 1) / count; ++i)
      tower_.stack().enqueue(sliced_ops_[i]);
  }
  upload(tower_.backend(), rows_.runs, plan.runs);
  upload(tower_.backend(), rows_.sources, plan.sources);
  return {rows_.runs.first(static_cast<int>(plan.runs.size())), rows_.sources, rows_.features};
}

}  // namespace forerun
