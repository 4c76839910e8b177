#include "models/latent_attention.h"

namespace forerun {

LatentMemory::LatentMemory(Arena& arena, DType activations, const LatentConfig& config, int max_rows,
                           int max_length) {
  const MlaShape shape = config.shape;
  const int items = shape.heads * max_rows;
  keys = arena.matrix(DType::kF32, max_rows, shape.rank + shape.rotated);
  narrow = arena.matrix(DType::kF32, max_rows, config.query_rank);
  narrow_normed = arena.matrix(activations, max_rows, config.query_rank);
  queries = arena.matrix(DType::kF32, items, shape.key_width());
  if (const int groups = config.output_groups; groups > 0) {
    projected = arena.matrix(DType::kF32, max_rows, shape.heads * shape.value);
    mixed = arena.matrix(activations, items, shape.key_width());
    grouped = arena.matrix(activations, groups * max_rows, projected.cols / groups);
    values = arena.matrix(DType::kF32, grouped.rows, config.output_rank);
    attended = arena.matrix(activations, max_rows, groups * config.output_rank);
    return;
  }
  projected = arena.matrix(DType::kF32, max_rows, shape.heads * (shape.plain + shape.rotated));
  plain = arena.matrix(activations, items, shape.plain);
  mixed = arena.matrix(activations, items, shape.rank);
  values = arena.matrix(DType::kF32, items, shape.value);
  attended = arena.matrix(activations, max_rows, shape.heads * shape.value);
  if (shape.index_heads == 0) return;
  index_keys = arena.matrix(DType::kF32, max_rows, shape.index_width);
  index_queries = arena.matrix(DType::kF32, max_rows, shape.index_heads * shape.index_width);
  index_weights = arena.matrix(DType::kF32, max_rows, shape.index_heads);
  index_scores = arena.table<float>(max_rows, round_up(max_length + kMaxNodes, kStrideUnit));
  selected = arena.table<int>(max_rows, shape.index_top);
}

}  // namespace forerun
