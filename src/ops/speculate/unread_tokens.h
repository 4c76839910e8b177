#pragma once

#include "state/batch.h"

// A drafter that needs nothing from the target reads a request's tokens only when it drafts for it, as a
// prompt chunk. PlaceRuns and LayOutRow run between these two rules.
namespace forerun {

// For each turn. The first turns take the rows, and the others wait for the next pass.
struct SizeLag {
  Sequences sequences;
  DeviceSpan<Turn> turns;
  DeviceSpan<int> known;  // by slot: the tokens that the drafter has read
  bool with_root;         // whose logits are then wanted
  int rows;
  DeviceSpan<Run> runs;

  HOST_DEVICE int lag_of(Turn turn) const {
    if (!turn.neural || sequences.slots[turn.slot].finish != Finish::kNone) return 0;
    return sequences.slots[turn.slot].cached + (with_root ? 1 : 0) - known[turn.slot];
  }

  HOST_DEVICE void operator()(int i) const {
    int left = rows;
    for (int earlier = 0; earlier < i && left > 0; ++earlier)
      left = greater(left - lag_of(turns[earlier]), 0);
    const int lag = lag_of(turns[i]);
    runs[i] = {.slot = turns[i].slot,
               .cached = lag > 0 ? known[turns[i].slot] : 0,
               .rows = lesser(lag, left),
               .logit_count = with_root && lag > 0 && lag <= left ? 1 : 0,
               .is_prompt = true};
  }
};

// For each run.
struct CloseLag {
  DeviceSpan<Run> runs;
  DeviceSpan<int> known;
  DeviceSpan<int> logit_rows;  // gets the root's, or -1

  HOST_DEVICE void operator()(int i) const {
    const Run run = runs[i];
    if (run.rows > 0) known[run.slot] += run.rows;
    logit_rows[i] = run.logit_count > 0 ? run.first_logit : -1;
  }
};

}  // namespace forerun
