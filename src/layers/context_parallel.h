#pragma once

#include <array>
#include <vector>

#include "comm/ranks.h"
#include "layers/layer_stats.h"

namespace forerun {

// Context parallelism for prefill. Each rank of the group runs its part of a batch's rows through the layers,
// and all-gathers the keys and values, so that every rank stores all of them.
class ContextParallel {
 public:
  // `own_rotations` are the RoPE tables of one rank's rows.
  ContextParallel(Arena& arena, Backend& backend, const ProcessGroup& group, const LayerStats& layers,
                  const std::vector<Matrix>& own_rotations, int hidden, int max_rows);

  // A smaller batch would leave some rank with only padding.
  bool can_split(int rows) const { return rows >= 2 * group_->size(); }
  // Returns this rank's part of the batch. The calls below take matrices with that part's rows.
  Batch split(const Batch& batch) const;
  // All ranks' rows, in the order in which they are gathered.
  DeviceSpan<Row> all_rows(const Batch& own) const { return rows_.first(own.rows.size * group_->size()); }
  // All-gathers `cols` columns from `first` on, into one of two buffers.
  Matrix gather(Matrix own, int first, int cols, int buffer = 0) const;
  // All-gathers whole rows, and puts them back in the order of the batch.
  void restore(Matrix own, Matrix out) const;

  Matrix residual;                // of this rank's rows
  std::vector<Matrix> rotations;  // the RoPE tables of all_rows()

 private:
  Backend* backend_;
  const ProcessGroup* group_;
  Batch own_;
  DeviceSpan<Row> rows_;
  DeviceSpan<int> origins_;
  Matrix sent_;
  std::array<Matrix, 2> gathered_;
};

}  // namespace forerun
