#pragma once

#include "ops/team.h"
#include "state/batch.h"

// Context parallelism cuts a batch's rows into two chunks for each rank. A rank takes one from each end, so
// that all have as many keys to attend to.
namespace forerun {

struct Zigzag {
  int ranks;
  int chunk;  // rows

  HOST_DEVICE int start(int rank, int half) const {
    return (half == 0 ? rank : 2 * ranks - 1 - rank) * chunk;
  }
};

// For each half and run: the part of it that this rank has, which may be empty.
struct ZigzagRunsOp {
  Zigzag zigzag;
  int rank;
  DeviceSpan<SequenceRows> runs;
  DeviceSpan<SequenceRows> own;

  int items() const { return own.size; }

  HOST_DEVICE void operator()(int i) const {
    const int half = i / runs.size;
    const auto inside = [&](int row) {
      return lesser(greater(row - zigzag.start(rank, half), 0), zigzag.chunk);
    };
    SequenceRows run = runs[i % runs.size];
    run.rows = inside(run.first_row + run.rows) - inside(run.first_row);
    run.first_row = half * zigzag.chunk + inside(run.first_row);
    own[i] = run;
  }
};

// For each row of all ranks, in the order in which they are gathered.
struct ZigzagRowsOp {
  Zigzag zigzag;
  int rank;
  Batch batch;
  Batch own;
  DeviceSpan<Row> gathered;
  DeviceSpan<int> origins;  // gets the row in `batch`, or -1 for padding

  int items() const { return gathered.size; }

  HOST_DEVICE void operator()(int i) const {
    const int half = i / zigzag.chunk % 2;
    const int origin = zigzag.start(i / own.rows.size, half) + i % zigzag.chunk;
    const bool exists = origin < batch.rows.size;
    Row row = exists ? batch.rows[origin] : Row{0, 0, -1, -1};
    origins[i] = exists ? origin : -1;
    gathered[i] = row;
    if (i / own.rows.size != rank) return;
    if (row.run >= 0) row.run += half * batch.runs.size;
    own.rows[i % own.rows.size] = row;
    for (int j = 0; j < kNearKeys && exists; ++j)
      own.near_cells[i % own.rows.size][j] = batch.near_cells[origin][j];
  }
};

// For each row, in fp32: fills `out` with columns from `first` on, and its padding with zeros.
struct CopyColumnsOp {
  Matrix in;
  int first;
  Matrix out;

  int items() const { return out.rows; }

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int row) const {
    for (int col = team.rank(); col < out.stride; col += team.size())
      out.row<float>(row)[col] = col < out.cols ? in.row<float>(row)[first + col] : 0;
  }
};

}  // namespace forerun
