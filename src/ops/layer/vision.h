#pragma once

#include <cstdint>

#include "ops/operands.h"
#include "ops/row_math.h"
#include "ops/team.h"
#include "state/batch.h"

// The portable ops of vision towers.
namespace forerun {

// The patches of a tile, from `first` on. They are numbered square by square, so that the merge x merge
// patches that become one row of the prompt are consecutive.
struct PatchGrid {
  int height;
  int width;
  int merge;
  int first = 0;

  HOST_DEVICE int y_of(int row) const {
    return (first + row) / (merge * width) * merge + (first + row) / merge % merge;
  }
  HOST_DEVICE int x_of(int row) const {
    return (first + row) % (merge * width) / (merge * merge) * merge + (first + row) % merge;
  }
};

// Fills in a tile's rows, each of which sees all patches, and their RoPE tables. The first half of a head's
// pairs turn by the patch's y, and the second half by its x. One item is a patch and a pair.
struct LayOutPatchesOp {
  PatchGrid grid;
  DeviceSpan<float> frequencies;
  DeviceSpan<Row> rows;
  DeviceTable<int> near_cells;
  Matrix rotations;

  int items() const { return rows.size * frequencies.size; }

  HOST_DEVICE void operator()(int i) const {
    const int row = i / frequencies.size;
    const int pair = i % frequencies.size;
    const float angle =
        static_cast<float>(2 * pair < frequencies.size ? grid.y_of(row) : grid.x_of(row)) * frequencies[pair];
    rotations.row<float>(row)[pair] = cosf(angle);
    rotations.row<float>(row)[frequencies.size + pair] = sinf(angle);
    if (pair > 0) return;
    rows[row] = {.position = rows.size - 1, .cell = row};
    for (int j = 0; j < kNearKeys; ++j) near_cells[row][j] = greater(rows.size - kNearKeys + j, -1);
  }
};

// How a tower reads a patch's pixels.
struct PatchFormat {
  int edge = 0;                // in pixels
  int frames = 1;              // a video model's convolution reads the picture this many times
  bool channels_last = false;  // the order is y, x, channel; else it is channel, frame, y, x
  // A value is byte * gain + offset, by channel.
  float gain[3] = {};
  float offset[3] = {};

  HOST_DEVICE int values() const { return 3 * frames * edge * edge; }
};

// Cuts a tile's RGB bytes into patches. One item is a patch.
struct CutPatchesOp {
  const std::uint8_t* pixels;
  PatchGrid grid;
  PatchFormat format;
  Matrix out;

  int items() const { return out.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const int edge = format.edge;
    const int line = 3 * grid.width * edge;
    const std::uint8_t* corner =
        pixels + std::int64_t{grid.y_of(row)} * edge * line + 3 * grid.x_of(row) * edge;
    for (int col = team.rank(); col < out.cols; col += team.size()) {
      const int channel = format.channels_last ? col % 3 : col / (out.cols / 3);
      const int pixel = format.channels_last ? col / 3 : col % (edge * edge);
      const auto place = pixel / edge * line + 3 * (pixel % edge) + channel;
      const auto byte = static_cast<float>(corner[place]);
      store(out, row, col, byte * format.gain[channel] + format.offset[channel]);
    }
  }
};

// Adds a square table of learnt positions, stretched bilinearly from corner to corner. One item is a patch.
struct AddSquarePositionsOp {
  PatchGrid grid;
  DeviceTable<float> table;
  int side;
  Matrix states;

  struct Taps {
    int low;
    int high;
    float share;  // of `high`
  };

  HOST_DEVICE Taps taps_of(int index, int size) const {
    const float place = static_cast<float>(index * (side - 1)) / static_cast<float>(greater(size - 1, 1));
    const auto low = static_cast<int>(place);
    return {low, lesser(low + 1, side - 1), place - static_cast<float>(low)};
  }

  int items() const { return states.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const Taps y = taps_of(grid.y_of(row), grid.height);
    const Taps x = taps_of(grid.x_of(row), grid.width);
    for (int col = team.rank(); col < states.cols; col += team.size()) {
      const auto along = [&](int line) {
        return (1 - x.share) * table[line * side + x.low][col] + x.share * table[line * side + x.high][col];
      };
      states.row<float>(row)[col] += (1 - y.share) * along(y.low) + y.share * along(y.high);
    }
  }
};

// Adds a learnt vector for each patch's x, and one for its y. One item is a patch.
struct AddAxisPositionsOp {
  PatchGrid grid;
  DeviceTable<float> by_x;
  DeviceTable<float> by_y;
  Matrix states;

  int items() const { return states.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const float* x = by_x[grid.x_of(row)].data;
    const float* y = by_y[grid.y_of(row)].data;
    for (int col = team.rank(); col < states.cols; col += team.size())
      states.row<float>(row)[col] += x[col] + y[col];
  }
};

// Concatenates the patches of each square. One item is a patch.
struct JoinPatchesOp {
  Matrix in;
  Matrix out;
  bool by_channel = false;  // the order is channel, patch; else it is patch, channel

  int items() const { return in.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const int patches = out.cols / in.cols;
    for (int col = team.rank(); col < in.cols; col += team.size())
      store(out, row / patches, by_channel ? col * patches + row % patches : row % patches * in.cols + col,
            load(in, row, col));
  }
};

// out = (gain * the mean of a square's patches - bias) * scale, in fp32. One item is a square.
struct AveragePatchesOp {
  Matrix in;
  Matrix out;
  float gain = 1;
  const float* bias = nullptr;  // by column; both or neither
  const float* scale = nullptr;

  int items() const { return out.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const int patches = in.rows / out.rows;
    for (int col = team.rank(); col < out.cols; col += team.size()) {
      float sum = 0;
      for (int i = 0; i < patches; ++i) sum += in.row<float>(row * patches + i)[col];
      const float mean = sum * gain / static_cast<float>(patches);
      out.row<float>(row)[col] = bias != nullptr ? (mean - bias[col]) * scale[col] : mean;
    }
  }
};

// out = `in` clamped to a range. One item is a Piece.
struct ClampOp {
  Matrix in;
  float low;
  float high;
  Matrix out;

  int items() const { return Piece::count(out); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    map_range(
        team, first, end, [&](int col) { return load(in, row, col); },
        [&](int col, float x) { store(out, row, col, lesser(greater(x, low), high)); });
  }
};

// Multiplies `values` by fp32 `factors`, element by element. One item is a Piece.
struct MultiplyOp {
  Matrix values;
  Matrix factors;

  int items() const { return Piece::count(values); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(values, item);
    map_range(
        team, first, end, [&](int col) { return load(values, row, col) * factors.row<float>(row)[col]; },
        [&](int col, float product) { store(values, row, col, product); });
  }
};

}  // namespace forerun
