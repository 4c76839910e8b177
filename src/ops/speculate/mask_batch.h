#pragma once

#include "state/batch.h"

namespace forerun {

// For each turn and step: a parallel drafter's chain of masked rows after the turn's committed ones. Row j of
// a turn guesses for all nodes of depth j + 2. Like a tree's rows, they use cells that the turn has reserved.
struct BuildMaskBatchOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  Token mask;
  int steps;
  Batch batch;
  DeviceSpan<int> sources;  // gets 0, the one row of the mask's features

  int items() const { return batch.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    const int seq = row / steps;
    const int step = row % steps;
    const DraftTree& tree = trees[seq];
    const int rows = tree.consulted ? lesser(steps, lesser(tree.max_size - 1, tree.max_depth) - 1) : 0;
    const int slot = seqs[seq].slot;
    const int cached = rows > 0 ? sequences.slots[slot].cached : 0;
    if (step == 0) batch.runs[seq] = {.slot = slot, .cached = cached, .rows = rows, .first_row = row};
    sources[row] = 0;
    batch.rows[row] = {0, 0, -1, -1};
    if (step < rows) lay_out_in_line(batch, row, seq, slot, cached + step, mask);
  }
};

}  // namespace forerun
