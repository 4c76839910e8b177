#pragma once

#include "state/batch.h"

namespace forerun {

// Builds a parallel drafter's chain of mask tokens after each sequence's committed rows. Row j of a sequence
// drafts for all nodes of depth j + 2. The rows use the KV cells reserved for the tree. One item is a row.
struct BuildMaskBatchOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  Token mask;
  int steps;
  Batch batch;
  DeviceSpan<int> sources;  // gets 0: all rows read the mask token's single hidden state

  int items() const { return batch.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    const int seq = row / steps;
    const int step = row % steps;
    const DraftTree& tree = trees[seq];
    const int rows =
        tree.has_neural_drafts ? lesser(steps, lesser(tree.max_size - 1, tree.max_depth) - 1) : 0;
    const int slot = seqs[seq].slot;
    const int cached = rows > 0 ? sequences.slots[slot].cached : 0;
    if (step == 0) batch.runs[seq] = {.slot = slot, .cached = cached, .rows = rows, .first_row = row};
    sources[row] = 0;
    batch.rows[row] = Row::padding();
    if (step < rows) lay_out_chain_row(batch, row, seq, slot, cached + step, mask);
  }
};

}  // namespace forerun
