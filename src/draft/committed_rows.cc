#include "draft/committed_rows.h"

namespace forerun {

CommittedRows::CommittedRows(Arena& arena, const RoundSizes& sizes, int feature_width)
    : features(arena.matrix(DType::kF32, sizes.rows, feature_width)),
      sources(arena.span<int>(sizes.rows)),
      last_slots(arena.span<int>(sizes.rows)),
      batch_(make_batch(arena, sizes.turns, sizes.rows)),
      totals_(arena.span<BatchTotals>(1)) {}

Batch CommittedRows::lay_out(Backend& backend, const Observation& observation, bool shifted, int kept) const {
  const DeviceSpan<Run> verified = observation.batch.runs;
  const DeviceSpan<Run> runs = batch_.runs.first(verified.size);
  backend.run(SizeCatchUp{verified, observation.outcomes, runs}, runs.size);
  backend.run(PlaceRuns{runs, totals_}, runs.size);
  const int rows = backend.traits().queued ? observation.batch.rows.size : totals_[0].rows;
  Batch batch = part_of(batch_, observation.sequences, runs.size, rows);
  batch.rows.data += kept;
  Sequences sequences = observation.sequences;
  sequences.tokens.data += shifted ? 1 : 0;
  backend.run(LayOutRow{sequences, observation.trees, totals_, batch}, rows);
  backend.run(TraceCatchUp{verified, observation.outcomes, batch, sources, last_slots}, rows);
  return batch;
}

}  // namespace forerun
