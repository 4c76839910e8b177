#pragma once

#include "backend/arena.h"
#include "draft/drafter.h"

namespace forerun {

// For a drafter that reads the target's streams: the rows of a round that were committed, a prompt chunk or
// an accepted path, as a chunk. Rejected rows are not among them.
class CommittedRows {
 public:
  CommittedRows(Arena& arena, const RoundSizes& sizes, int feature_width);

  // With `shifted`, a row carries the token after its own. The first `kept` rows of earlier calls stay.
  Batch lay_out(Backend& backend, const Observation& observation, bool shifted, int kept = 0) const;
  Batch first(int rows) const { return {.rows = batch_.rows.first(rows)}; }  // enough to store them

  Matrix features;             // the target's taps
  DeviceSpan<int> sources;     // each row's among them
  DeviceSpan<int> last_slots;  // the slot at a run's last row, else -1

 private:
  Batch batch_;
  DeviceSpan<BatchTotals> totals_;
};

}  // namespace forerun
