#pragma once

#include "ops/team.h"
#include "state/batch.h"

namespace forerun {

// For each piece of `out`, in fp32: out = keep * out + gain * in.
struct ScaleAddOp {
  Matrix in;
  float gain;
  Matrix out;
  float keep;

  int items() const { return Piece::count(out); }

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int item) const {
    const Piece piece(out, item);
    const float* from = in.row<float>(piece.row);
    float* to = out.row<float>(piece.row);
    for (int col = piece.first + team.rank(); col < piece.end; col += team.size())
      to[col] = keep * to[col] + gain * from[col];
  }
};

// For each piece.
struct ZeroOp {
  Matrix values;

  int items() const { return Piece::count(values); }

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int item) const {
    const auto [row, first, end] = Piece(values, item);
    for (int col = first + team.rank(); col < end; col += team.size()) values.row<float>(row)[col] = 0;
  }
};

// For each row: zeroes it if it is at position 0.
struct ZeroFirstPositionOp {
  DeviceSpan<Row> rows;
  Matrix values;

  int items() const { return values.rows; }

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int row) const {
    for (int col = team.rank(); col < values.cols && rows[row].position == 0; col += team.size())
      values.row<float>(row)[col] = 0;
  }
};

}  // namespace forerun
