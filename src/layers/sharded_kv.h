#pragma once

#include <array>

#include "comm/process_group.h"
#include "layers/caches.h"
#include "layers/layer_stats.h"

namespace forerun {

struct BuildOptions;

// Attention over a KV cache that decode context parallelism has sharded by position (see KvShard). Without
// tensor parallelism, all ranks have the same queries, and each merges all results. With it, they first
// gather each other's heads, and each merges only its own.
class ShardedKv {
 public:
  // A batch as the shard sees it.
  struct View {
    Batch batch;
    DeviceSpan<int> key_counts;  // by row
  };

  ShardedKv(Arena& arena, Backend& backend, const BuildOptions& options, const LayerStats& layers,
            int max_rows);

  // Lays out the pass's batch, or with `has_whole_images` its copy in which images see themselves.
  void lay_out(const Batch& batch, const Caches& caches, bool has_whole_images = false) const;
  View view(const Batch& batch, const Caches& caches, bool has_whole_images = false) const;

  // These take an op as on one rank, and run it on the view.
  void attend(AttentionOp op, const View& view) const;
  void attend(MlaAttentionOp op, const View& view) const;
  void select(IndexerTopKOp op, const View& view, KvShard shard) const;

 private:
  int gathered_ranks() const { return splits_heads_ ? count_ : 1; }
  int own_window(int window) const { return ceil_div(window, count_); }
  void merge(const HeadVectors& results, DeviceSpan<int> key_counts, const HeadVectors& out) const;

  Backend& backend_;
  const ProcessGroup& group_;
  int count_;
  bool splits_heads_;
  std::array<View, 2> views_;
  // These hold matrices whose shapes depend on the layer.
  void* gathered_queries_;
  void* joined_queries_;
  void* results_;
  void* sent_;
  void* received_;
  float* log_sums_;
  // For sparse attention.
  Matrix best_scores_;
  Matrix all_scores_;
  DeviceTable<int> candidates_;
  DeviceSpan<int> selected_counts_;
};

}  // namespace forerun
