#include "layers/sharded_kv.h"

#include <algorithm>
#include <utility>

#include "layers/layer_stack.h"

namespace forerun {

ShardedKv::ShardedKv(Arena& arena, Backend& backend, const BuildOptions& options, const LayerStats& layers,
                     int max_rows)
    : backend_(backend),
      group_(*options.kv_group),
      count_(options.kv_shards),
      splits_heads_(options.layout.tp > 1) {
  for (View& view : views_) {
    view = {{.runs = arena.span<SequenceRows>(max_rows),
             .rows = arena.span<Row>(max_rows),
             .near_cells = arena.table<int>(max_rows, kNearKeys)},
            arena.span<int>(max_rows)};
  }
  int heads = 0;
  int query_width = 0;
  int value_width = 0;
  int top_k = 0;
  for (const AttentionStats& layer : layers.attention) {
    heads = std::max(heads, layer.heads.queries);
    query_width = std::max(query_width, layer.mla ? layer.mla->key_width() : layer.heads.head_dim);
    value_width = std::max(value_width, layer.mla ? layer.mla->kv_lora_rank : layer.heads.head_dim);
    top_k = std::max(top_k, layer.mla ? layer.mla->index_top_k : 0);
  }
  const std::size_t lines =
      std::size_t{1} * max_rows * heads * gathered_ranks();  // pairs of a row and a head
  const std::size_t value_bytes = size_of(backend.traits().activations);
  for (void** queries : {&gathered_queries_, &joined_queries_})
    *queries = arena.raw(splits_heads_ ? sizeof(float) * lines * round_up(query_width, kStrideUnit) : 0);
  results_ = arena.raw(value_bytes * lines * round_up(value_width, kStrideUnit));
  sent_ = arena.raw(value_bytes * lines * Partials::stride_for(value_width));
  received_ = arena.raw(value_bytes * max_rows * heads * count_ * Partials::stride_for(value_width));
  log_sums_ = static_cast<float*>(arena.raw(sizeof(float) * lines));
  best_scores_ = arena.matrix(DType::kF32, max_rows, top_k);
  all_scores_ = arena.matrix(DType::kF32, max_rows * count_, top_k);
  candidates_ = arena.table<int>(max_rows, top_k);
  selected_counts_ = arena.span<int>(max_rows);
}

ShardedKv::View ShardedKv::view(const Batch& batch, const Caches& caches, bool has_whole_images) const {
  const auto& [own, key_counts] = views_[has_whole_images ? 1 : 0];
  return {{.runs = own.runs.first(batch.runs.size),
           .rows = own.rows.first(batch.rows.size),
           .near_cells = own.near_cells,
           .blocks = caches.shard_blocks,
           .is_small = batch.is_small},
          key_counts};
}

void ShardedKv::lay_out(const Batch& batch, const Caches& caches, bool has_whole_images) const {
  const auto [own, key_counts] = view(batch, caches, has_whole_images);
  backend_.enqueue(ShardBatchOp{batch, caches.shard, own, key_counts});
}

void ShardedKv::attend(AttentionOp op, const View& view) const {
  Heads& heads = op.cache.heads;
  const int rows = op.queries.rows;
  const HeadVectors out{op.out, heads.queries, heads.head_dim, true};
  if (splits_heads_) {
    const int cols = heads.queries * heads.stride;
    const Matrix room{gathered_queries_, op.queries.type, rows * count_, cols, op.queries.stride};
    const Matrix gathered = group_.all_gather(op.queries, room);
    op.queries = matrix_in(joined_queries_, op.queries.type, rows, cols * count_);
    backend_.enqueue(JoinQueriesOp{gathered, cols, op.queries});
    heads.queries *= count_;
  }
  if (group_.rank() > 0) op.cache.sinks = nullptr;
  op.cache.window = own_window(op.cache.window);
  op.batch = view.batch;
  op.out = matrix_in(results_, op.out.type, rows, heads.queries * heads.head_dim);
  op.log_sums = log_sums_;
  backend_.enqueue(op);
  merge({op.out, heads.queries, heads.head_dim, true}, view.key_counts, out);
}

void ShardedKv::attend(MlaAttentionOp op, const View& view) const {
  const HeadVectors out{op.out, op.heads(), op.out.cols, false};
  if (splits_heads_)
    op.queries = group_.all_gather(
        op.queries, matrix_in(gathered_queries_, DType::kF32, op.queries.rows * count_, op.queries.cols));
  op.window = own_window(op.window);
  op.batch = view.batch;
  op.out = matrix_in(results_, op.out.type, op.queries.rows, op.out.cols);
  op.log_sums = log_sums_;
  const bool is_sparse = op.selected.width > 0;
  if (is_sparse) op.selected_counts = selected_counts_.data;
  backend_.enqueue(op);
  merge({op.out, op.heads(), op.out.cols, false}, is_sparse ? selected_counts_ : view.key_counts, out);
}

void ShardedKv::select(IndexerTopKOp op, const View& view, KvShard shard) const {
  const int rows = view.batch.rows.size;
  const DeviceTable<int> selected = std::exchange(op.selected, candidates_);
  op.batch = view.batch;
  op.key_counts = view.key_counts.data;
  op.best_scores = best_scores_.first(rows);
  backend_.enqueue(op);
  backend_.enqueue(KeepBestOfAllRanksOp{group_.all_gather(op.best_scores, all_scores_), shard, candidates_,
                                        selected, selected_counts_.first(rows)});
}

void ShardedKv::merge(const HeadVectors& results, DeviceSpan<int> key_counts, const HeadVectors& out) const {
  const int own_lines = out.heads * out.rows();
  const auto partials = [&](void* memory, int lines) {
    return Matrix{memory, out.matrix.type, lines, out.width, Partials::stride_for(out.width)};
  };
  const Matrix sent = partials(sent_, own_lines * gathered_ranks());
  const Matrix received = partials(received_, own_lines * count_);
  backend_.enqueue(PackPartialsOp{results, log_sums_, key_counts, {sent}});
  if (splits_heads_) {
    group_.all_to_all(sent, group_.slabs(own_lines), received, group_.slabs(own_lines));
  } else {
    group_.all_gather(sent, received);
  }
  backend_.enqueue(MergePartialsOp{{received}, count_, out});
}

}  // namespace forerun
