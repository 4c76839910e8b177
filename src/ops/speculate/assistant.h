#pragma once

#include "ops/layer/moe.h"

// The ops of an assistant drafter, which has no KV of its own and attends to the target's.
namespace forerun {

// Builds the batch of a tree level. At any depth, a row sees only the cached tokens and has the root's RoPE
// position. One item is a row.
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
    lay_out_chain_row(seen, row, node.run, run.slot, run.cached - 1, node.token);
    rotated[row].position = run.cached;
  }
};

// Scatters the logits of a row's chosen vocabulary clusters into `logits`, whose columns are ordered by
// cluster. All other columns get -1e4. One item is a Piece.
struct ScatterClusterLogitsOp {
  DeviceTable<ExpertChoice> choices;
  Matrix results;
  Matrix logits;

  int items() const { return Piece::count(logits); }

  HOST_DEVICE void operator()(auto& team, int item) const {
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
