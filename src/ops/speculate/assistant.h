#pragma once

#include "ops/layer/moe.h"

// For a drafter that has no KV, and reads the target's.
namespace forerun {

// For each row of a level. Whatever its depth, it sees the cached tokens and is rotated like the root.
struct BuildRootBatchOp {
  Batch level;
  Batch seen;
  DeviceSpan<Row> rotated;

  int items() const { return seen.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    const Row node = level.rows[row];
    rotated[row] = seen.rows[row] = node;
    if (node.run < 0) return;
    const SequenceRows run = level.runs[node.run];
    lay_out_in_line(seen, row, node.run, run.slot, run.cached - 1, node.token);
    rotated[row].position = run.cached;
  }
};

// For each piece of `logits`, whose columns go by cluster. Those of clusters that the row has not chosen get
// no chance.
struct ScatterClusterLogitsOp {
  DeviceTable<ExpertChoice> choices;
  Matrix results;
  Matrix logits;

  int items() const { return Piece::count(logits); }

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int item) const {
    const auto [row, first, end] = Piece(logits, item);
    float* out = logits.row<float>(row);
    for (int col = first + team.rank(); col < end; col += team.size()) out[col] = -1e4F;
    team.sync();
    for (int i = 0; i < choices.width; ++i) {
      const ExpertChoice choice = choices[row][i];
      const int start = choice.expert * results.cols;
      for (int col = greater(first, start) + team.rank(); col < lesser(end, start + results.cols);
           col += team.size())
        out[col] = results.row<float>(choice.place)[col - start];
    }
  }
};

}  // namespace forerun
