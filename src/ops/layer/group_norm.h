#pragma once

#include "ops/row_math.h"
#include "ops/team.h"

// An RMSNorm over groups of columns, which tensor parallelism may have split over ranks.
namespace forerun {

// This rank's groups: `count` runs of `width` columns of `values`, from column `start` on.
struct ColumnGroups {
  Matrix values;
  int start;
  int width;
  int count;
  int first;  // the first group's number among all ranks' groups

  HOST_DEVICE const float* of(int row, int group) const {
    return values.row<float>(row) + start + group * width;
  }
};

// Writes gain * the sum of each group's squares, or 0 for a group of other ranks. One item is an element of
// `sums`.
struct SumSquaresOp {
  ColumnGroups groups;
  float gain;
  Matrix sums;

  int items() const { return sums.rows * sums.cols; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / sums.cols;
    const int own = item % sums.cols - groups.first;
    float squares = 0;
    for (int i = team.rank(); i < groups.width && own >= 0 && own < groups.count; i += team.size())
      squares += groups.of(row, own)[i] * groups.of(row, own)[i];
    squares = team.sum(squares);
    if (team.rank() == 0) sums.row<float>(row)[item % sums.cols] = gain * squares;
  }
};

// Writes each normed group to the same columns of `out`, which may be the input. One item is a row and a
// group.
struct GroupRmsNormOp {
  static constexpr bool kReadsAhead = true;

  ColumnGroups groups;
  const float* scale;
  float epsilon;
  Matrix mean_squares;  // by row and group, over all ranks; empty if the groups are whole
  Matrix out;

  int items() const { return groups.values.rows * groups.count; }
  bool runs_in_warps() const { return groups.width <= 512; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / groups.count;
    const int group = item % groups.count;
    const int first = group * groups.width;
    const float* values = groups.of(row, group);
    team.prefetch(scale + first, groups.width);
    team.await_inputs();
    const float factor = mean_squares.data != nullptr
                             ? 1 / sqrtf(mean_squares.row<float>(row)[groups.first + group] + epsilon)
                             : inverse_rms(team, values, groups.width, 0, epsilon);
    map_range(
        team, 0, groups.width, [&](int i) { return values[i] * factor * scale[first + i]; },
        [&](int i, float normed) { store(out, row, groups.start + first + i, normed); });
  }
};

}  // namespace forerun
