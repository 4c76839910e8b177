#pragma once

#include "state/batch.h"

// After a commit, a drafter with its own KV runs the committed rows again, as a prefill chunk, on the
// target's hidden states. PlaceRowsOp and BuildBatchOp run between these two ops.
namespace forerun {

// Makes a prefill run of the committed rows. One item is a sequence.
struct CountAcceptedRowsOp {
  DeviceSpan<SequenceRows> verified;
  DeviceSpan<Outcome> outcomes;
  DeviceSpan<SequenceRows> runs;

  int items() const { return runs.size; }

  HOST_DEVICE void operator()(int i) const {
    const SequenceRows run = verified[i];
    runs[i] = {.slot = run.slot,
               .cached = run.cached,
               .rows = run.is_prefill ? run.rows : outcomes[i].count,
               .is_prefill = true};
  }
};

// Maps each row of the drafter's batch to the target's row. One item is a row.
struct MapAcceptedRowsOp {
  DeviceSpan<SequenceRows> verified;
  DeviceSpan<Outcome> outcomes;
  Batch batch;
  DeviceSpan<int> sources;  // gets the target's row
  DeviceSpan<int> slots;    // gets the slot at a run's last row, whose state the next drafts start from

  int items() const { return batch.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    const int owner = batch.rows[row].run;
    sources[row] = slots[row] = -1;
    if (owner < 0) return;
    const SequenceRows run = batch.runs[owner];
    const int step = row - run.first_row;
    sources[row] =
        verified[owner].first_row + (verified[owner].is_prefill ? step : outcomes[owner].path[step]);
    if (step == run.rows - 1) slots[row] = run.slot;
  }
};

}  // namespace forerun
