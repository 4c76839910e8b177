#pragma once

#include "ops/team.h"
#include "state/batch.h"

namespace forerun {

// out = keep * out + gain * in, in fp32. One item is a Piece of `out`.
struct ScaleAddOp {
  Matrix in;
  float gain;
  Matrix out;
  float keep;

  int items() const { return Piece::count(out); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const Piece piece(out, item);
    const float* from = in.row<float>(piece.row);
    float* to = out.row<float>(piece.row);
    map_range(
        team, piece.first, piece.end, [&](int col) { return keep * to[col] + gain * from[col]; },
        [&](int col, float sum) { to[col] = sum; });
  }
};

// Zeroes an fp32 matrix. One item is a Piece.
struct ZeroOp {
  Matrix values;

  int items() const { return Piece::count(values); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(values, item);
    for (int col = first + team.rank(); col < end; col += team.size()) values.row<float>(row)[col] = 0;
  }
};

// Zeroes the rows that are at position 0. One item is a row.
struct ZeroFirstPositionOp {
  DeviceSpan<Row> rows;
  Matrix values;

  int items() const { return values.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    for (int col = team.rank(); col < values.cols && rows[row].position == 0; col += team.size())
      values.row<float>(row)[col] = 0;
  }
};

}  // namespace forerun
