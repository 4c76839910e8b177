#pragma once

#include <array>
#include <vector>

#include "comm/ranks.h"
#include "models/config.h"

namespace forerun {

// Shares a batch out among the ranks of a context group. Each runs its rows through the layers, and stores
// the keys of all.
class ContextSplit {
 public:
  ContextSplit(Arena& arena, Backend& backend, const ProcessGroup& group, const ModelConfig& config,
               int max_rows);

  // Else some rank would have only padding.
  bool is_worth(int rows) const { return rows >= 2 * group_->size(); }
  // Returns this rank's part. The calls below take matrices with its rows.
  Batch split(const Batch& batch) const;

  // All ranks' rows, as they are gathered.
  DeviceSpan<Row> all_rows(const Batch& own) const { return rows_.first(own.rows.size * group_->size()); }
  // Gathers columns. Two results can live at a time.
  Matrix gather(Matrix own, int first, int cols, int which = 0) const;
  // Gathers rows, in the order of the batch.
  void restore(Matrix own, Matrix out) const;

  Matrix stream;
  std::vector<Matrix> rotations;  // of all_rows(), for each of the config's ropes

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
