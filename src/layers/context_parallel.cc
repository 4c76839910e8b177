#include "layers/context_parallel.h"

#include <algorithm>

namespace forerun {
namespace {

Matrix with_width(Matrix room, int cols) {
  FORERUN_CHECK(cols <= room.cols);
  return {room.data, room.type, room.rows, cols, round_up(cols, kStrideUnit)};
}

}  // namespace

ContextParallel::ContextParallel(Arena& arena, Backend& backend, const ProcessGroup& group,
                                 const LayerStats& layers, const std::vector<Matrix>& own_rotations,
                                 int hidden, int max_rows)
    : backend_(&backend), group_(&group) {
  const int all = round_up(max_rows, 2 * group.size());
  const int own = all / group.size();
  int widest = hidden;
  for (const AttentionStats& layer : layers.attention)
    widest =
        std::max(widest, layer.mla ? layer.mla->cell_width() : 2 * layer.heads.kv * layer.heads.head_dim);
  residual = arena.matrix(DType::kF32, own, hidden);
  for (const Matrix& table : own_rotations) rotations.push_back(arena.matrix(DType::kF32, all, table.cols));
  own_ = {.runs = arena.span<SequenceRows>(2 * max_rows),
          .rows = arena.span<Row>(own),
          .near_cells = arena.table<int>(own, kNearKeys)};
  rows_ = arena.span<Row>(all);
  origins_ = arena.span<int>(all);
  sent_ = arena.matrix(DType::kF32, own, widest);
  for (Matrix& gathered : gathered_) gathered = arena.matrix(DType::kF32, all, widest);
}

Batch ContextParallel::split(const Batch& batch) const {
  const Zigzag zigzag{group_->size(), ceil_div(batch.rows.size, 2 * group_->size())};
  const Batch own{.runs = own_.runs.first(2 * batch.runs.size),
                  .rows = own_.rows.first(2 * zigzag.chunk),
                  .near_cells = own_.near_cells,
                  .blocks = batch.blocks,
                  .is_split = true,
                  .prefill_rows = batch.prefill_rows / group_->size(),
                  .images = batch.images};
  backend_->enqueue(ZigzagRunsOp{zigzag, group_->rank(), batch.runs, own.runs});
  backend_->enqueue(ZigzagRowsOp{zigzag, group_->rank(), batch, own, all_rows(own), origins_});
  return own;
}

Matrix ContextParallel::gather(Matrix own, int first, int cols, int buffer) const {
  const Matrix sent = with_width(sent_, cols).first(own.rows);
  backend_->enqueue(CopyColumnsOp{own, first, sent});
  return group_->all_gather(sent, with_width(gathered_[buffer], cols));
}

void ContextParallel::restore(Matrix own, Matrix out) const {
  const Matrix all = gather(own, 0, own.cols);
  backend_->enqueue(CopyRowsOp{all, out, {.to = origins_.first(all.rows)}});
}

}  // namespace forerun
