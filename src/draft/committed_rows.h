#pragma once

#include "backend/arena.h"
#include "draft/drafter.h"

namespace forerun {

// For a drafter that reads the target's hidden states: a round's committed rows, laid out as a prefill batch.
// Those are prompt chunks and accepted paths, without the rejected drafts.
class CommittedRows {
 public:
  CommittedRows(Arena& arena, const RoundSizes& sizes, int feature_width);

  // With `shifted`, a row carries the token after its own, as EAGLE needs. The first `kept` rows, from
  // earlier calls, stay.
  Batch lay_out(Backend& backend, const Observation& observation, bool shifted, int kept = 0) const;
  Batch first(int rows) const { return {.rows = batch_.rows.first(rows)}; }  // enough to store their KV

  Matrix features;             // the target's hidden states, which its forward pass writes
  DeviceSpan<int> sources;     // for each row, its row in `features`
  DeviceSpan<int> last_slots;  // for each row, its slot if it is its sequence's last, else -1

 private:
  Batch batch_;
  DeviceSpan<BatchTotals> totals_;
};

}  // namespace forerun
