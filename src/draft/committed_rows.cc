#include "draft/committed_rows.h"

namespace forerun {

CommittedRows::CommittedRows(Arena& arena, const RoundSizes& sizes, int feature_width)
    : features(arena.matrix(DType::kF32, sizes.rows, feature_width)),
      sources(arena.span<int>(sizes.rows)),
      last_slots(arena.span<int>(sizes.rows)),
      batch_(make_batch(arena, sizes.seqs, sizes.rows)),
      totals_(arena.span<BatchTotals>(1)) {}

Batch CommittedRows::lay_out(Backend& backend, const Observation& observation, bool shifted, int kept) const {
  const DeviceSpan<SequenceRows> verified = observation.batch.runs;
  const DeviceSpan<SequenceRows> runs = batch_.runs.first(verified.size);
  backend.enqueue(CountAcceptedRowsOp{verified, observation.outcomes, runs});
  backend.enqueue(PlaceRowsOp{runs, totals_});
  const int rows = backend.traits().runs_ahead() ? observation.batch.rows.size : totals_[0].rows;
  Batch batch = part_of(batch_, observation.sequences, runs.size, rows);
  batch.rows.data += kept;
  batch.prefill_rows = observation.batch.prefill_rows;
  Sequences sequences = observation.sequences;
  sequences.tokens.data += shifted ? 1 : 0;
  backend.enqueue(BuildBatchOp{sequences, observation.trees, totals_, batch});
  backend.enqueue(MapAcceptedRowsOp{verified, observation.outcomes, batch, sources, last_slots});
  return batch;
}

}  // namespace forerun
