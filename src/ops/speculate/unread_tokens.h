#pragma once

#include "state/batch.h"

// A drafter that needs no hidden states from the target reads a request's tokens only when it drafts for it,
// as a prefill chunk. PlaceRowsOp and BuildBatchOp run between these two ops.
namespace forerun {

// Shares out `rows` among the unread tokens. Earlier sequences go first, and the rest wait for the next pass.
// One item is a sequence.
struct CountUnreadTokensOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<int> known;  // by slot: the tokens that the drafter has read
  bool with_root;         // also read the root, and compute its logits
  int rows;
  DeviceSpan<SequenceRows> runs;

  HOST_DEVICE int lag_of(SequencePlan seq) const {
    if (!seq.neural || sequences.slots[seq.slot].finish != Finish::kNone) return 0;
    return sequences.slots[seq.slot].cached + (with_root ? 1 : 0) - known[seq.slot];
  }

  int items() const { return runs.size; }

  HOST_DEVICE void operator()(int i) const {
    int left = rows;
    for (int earlier = 0; earlier < i && left > 0; ++earlier) left = greater(left - lag_of(seqs[earlier]), 0);
    const int lag = lag_of(seqs[i]);
    runs[i] = {.slot = seqs[i].slot,
               .cached = lag > 0 ? known[seqs[i].slot] : 0,
               .rows = lesser(lag, left),
               .logit_count = with_root && lag > 0 && lag <= left ? 1 : 0,
               .is_prefill = true};
  }
};

// Advances `known` past the rows that were just read. One item is a sequence.
struct MarkTokensReadOp {
  DeviceSpan<SequenceRows> runs;
  DeviceSpan<int> known;
  DeviceSpan<int> logit_rows;  // gets the root's row of logits, or -1

  int items() const { return runs.size; }

  HOST_DEVICE void operator()(int i) const {
    const SequenceRows run = runs[i];
    if (run.rows > 0) known[run.slot] += run.rows;
    logit_rows[i] = run.logit_count > 0 ? run.first_logit : -1;
  }
};

}  // namespace forerun
