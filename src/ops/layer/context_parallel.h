#pragma once

#include "state/batch.h"

// Context parallelism uses the zigzag split, so that every rank has the same attention work: the rows are cut
// into two chunks per rank, and a rank takes one from each end.
namespace forerun {

struct Zigzag {
  int ranks;
  int chunk;  // rows in a chunk

  HOST_DEVICE int start(int rank, int half) const {
    return (half == 0 ? rank : 2 * ranks - 1 - rank) * chunk;
  }
};

// Clips the batch's runs to this rank's two chunks; a result may be empty. One item is a chunk and a run.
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

// Lists the rows of all ranks in all-gather order, and fills this rank's batch. One item is a gathered row.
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
    Row row = exists ? batch.rows[origin] : Row::padding();
    origins[i] = exists ? origin : -1;
    gathered[i] = row;
    if (i / own.rows.size != rank) return;
    if (row.run >= 0) row.run += half * batch.runs.size;
    own.rows[i % own.rows.size] = row;
    for (int j = 0; j < kNearKeys && exists; ++j)
      own.near_cells[i % own.rows.size][j] = batch.near_cells[origin][j];
  }
};

// Copies fp32 columns from `first` on to `out`, and zeroes its padding. One item is a row.
struct CopyColumnsOp {
  Matrix in;
  int first;
  Matrix out;

  int items() const { return out.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    for (int col = team.rank(); col < out.stride; col += team.size())
      out.row<float>(row)[col] = col < out.cols ? in.row<float>(row)[first + col] : 0;
  }
};

}  // namespace forerun
