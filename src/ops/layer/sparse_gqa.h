#pragma once

#include "ops/layer/mla.h"

// The ops around Qwen4's sparse GQA, which runs as MlaAttentionOp, once for each KV head. A cell has the
// head's value, and then its key. A query has zeros in place of the value, so only the key counts in its
// score.
namespace forerun {

// Applies an RMSNorm and half-split RoPE to a head, and calls put(element, value) with the results.
struct HeadRotary {
  int width;
  int rotated;  // the leading elements
  const float* scale;
  float epsilon;
  Matrix rotations;

  HOST_DEVICE void operator()(auto& team, int row, const float* head, auto put) const {
    const float factor = inverse_rms(team, head, width, 0, epsilon);
    const auto normed = [&](int i) { return head[i] * factor * scale[i]; };
    rotate_pairs(team, rotations.row<float>(row), rotated, false, normed, put);
    map_range(team, rotated, width, normed, put);
  }
};

// Writes one KV head's cell. One item is a row.
struct SparseStoreKvOp {
  DeviceSpan<Row> rows;
  Matrix projected;
  int key;  // this and `value` are columns of `projected`
  int value;
  HeadRotary rotary;
  int key_offset;  // in a cell
  DeviceTable<Bf16> cells;

  int items() const { return projected.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    if (rows[row].run < 0) return;
    Bf16* cell = cells[rows[row].cell].data;
    const float* own = projected.row<float>(row);
    for (int i = team.rank(); i < rotary.width; i += team.size()) cell[i] = to_bf16(own[value + i]);
    rotary(team, row, own + key, [&](int i, float rotated) { cell[key_offset + i] = to_bf16(rotated); });
  }
};

// Norms and rotates query heads, which lie `step` columns apart in `projected`. One item is a head and a row.
struct SparseQueryOp {
  Matrix projected;
  int heads;
  int step;
  HeadRotary rotary;
  // With a `key_offset`, there is a row for each head and token, laid out like a cell. Without one, a token's
  // heads lie side by side, as an indexer takes them.
  int key_offset;
  Matrix queries;

  int items() const { return heads * projected.rows; }
  static bool runs_in_warps() { return true; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item % projected.rows;
    const int head = item / projected.rows;
    float* out = key_offset > 0 ? queries.row<float>(item) + key_offset
                                : queries.row<float>(row) + head * rotary.width;
    rotary(team, row, projected.row<float>(row) + head * step, [&](int i, float value) { out[i] = value; });
  }
};

// Puts a token's heads side by side, each times the sigmoid of the gate that follows its query in
// `projected`. One item is a head and a row.
struct GateHeadsOp {
  Matrix mixed;  // a row for each head and token
  Matrix projected;
  Matrix out;

  int items() const { return mixed.rows; }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item % out.rows;
    const int first = item / out.rows * mixed.cols;
    const float* gates = projected.row<float>(row) + 2 * first + mixed.cols;
    map_range(
        team, 0, mixed.cols, [&](int i) { return TwoFloats{load(mixed, item, i), gates[i]}; },
        [&](int i, TwoFloats own) { store(out, row, first + i, own.first * sigmoid(own.second)); });
  }
};

}  // namespace forerun
