#pragma once

#include <cmath>

#include "ops/layer/mla.h"

// The ops of DeepSeek-V4's attention, an MLA whose one vector per token is both key and value in full, RoPE
// part included. MlaShape::kv_lora_rank is the width of the part without RoPE.
namespace forerun {

// Rounds to the nearest E4M3 number. The magnitude must be at most 448.
HOST_DEVICE inline float round_to_fp8(float value) {
  const float step = float_from_bits(greater(bits_of(value) & 0x7f800000U, bits_of(0x1p-6F))) / 8;
  return nearbyintf(value / step) * step;
}

// Norms a token's vector and writes its cell. One item is a row.
struct WindowMlaStoreOp {
  static constexpr bool kReadsAhead = true;
  static constexpr int kGroup = 64;

  MlaShape shape;
  DeviceSpan<Row> rows;
  Matrix rotations;
  Matrix keys;  // may be overwritten
  const float* scale;
  float epsilon;
  DeviceTable<Bf16> cells;
  bool rounds_to_fp8;  // the channels without RoPE, in groups with a power-of-two scale

  int items() const { return keys.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    if (rows[row].run < 0) return;
    Bf16* cell = cells[rows[row].cell].data;
    const float* key = keys.row<float>(row);
    team.prefetch(scale, keys.cols);
    team.await_inputs();
    const float factor = inverse_rms(team, key, keys.cols, 0, epsilon);
    const auto normed = [&](int i) { return key[i] * factor * scale[i]; };
    const auto put = [&](int i, float value) { cell[i] = to_bf16(value); };
    rounds_to_fp8 ? round_groups(team, keys.row<float>(row), normed, put)
                  : map_range(team, 0, shape.kv_lora_rank, normed, put);
    rotate_pairs(
        team, rotations.row<float>(row), shape.rope_dim, true,
        [&](int i) { return normed(shape.kv_lora_rank + i); },
        [&](int i, float value) { cell[shape.rope_offset() + i] = to_bf16(value); });
  }

 private:
  // Each thread scans its whole group for the largest value, which is faster than a reduction across threads.
  HOST_DEVICE void round_groups(auto& team, float* key, auto normed, auto put) const {
    const int count = shape.kv_lora_rank;
    map_range(team, 0, count, normed, [&](int i, float value) { key[i] = value; });
    team.sync();
    const ThreadRange own(team, count);
    float unit = 0;
    for (int i = own.first; i < own.end; ++i) {
      if (i == own.first || i % kGroup == 0) {
        float top = 1e-4F;
        for (int j = 0; j < kGroup; ++j)
          top = greater(top, fabsf(key[lesser(i / kGroup * kGroup + j, count - 1)]));
        unit = float_from_bits((bits_of(top / 448) + 0x7fffffU) & 0x7f800000U);
      }
      put(i, round_to_fp8(key[i] / unit) * unit);
    }
  }
};

// RMS-norms a query without weights, applies RoPE, and lays it out like a cell. One item is a head and a row.
struct WindowMlaQueryOp {
  static constexpr bool kReadsAhead = true;

  MlaShape shape;
  Matrix rotations;
  Matrix projected;
  float epsilon;
  Matrix queries;

  int items() const { return shape.heads * projected.rows; }
  static bool runs_in_warps() { return true; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item % projected.rows;
    const float* query = projected.row<float>(row) + item / projected.rows * shape.v_dim;
    float* out = queries.row<float>(item);
    const float* rotation = rotations.row<float>(row);
    team.prefetch(rotation, shape.rope_dim);
    team.await_inputs();
    team.prefetch(query, shape.v_dim);
    const float factor = inverse_rms(team, query, shape.v_dim, 0, epsilon);
    map_range(
        team, 0, shape.kv_lora_rank, [&](int i) { return query[i] * factor; },
        [&](int i, float value) { out[i] = value; });
    rotate_pairs(
        team, rotation, shape.rope_dim, true, [&](int i) { return query[shape.kv_lora_rank + i] * factor; },
        [&](int i, float value) { out[shape.rope_offset() + i] = value; });
  }
};

// Undoes the row's RoPE on the attention output, and writes it to its group of heads for the grouped output
// projection. One item is a head and a row.
struct InverseRopeOp {
  MlaShape shape;
  Matrix rotations;
  Matrix mixed;
  Matrix groups;

  int items() const { return mixed.rows; }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int rows = mixed.rows / shape.heads;
    const int heads = groups.cols / shape.v_dim;  // of a group
    const int head = item / rows;
    const auto at = [&](int i) { return load(mixed, item, i); };
    const auto put = [&](int i, float value) {
      store(groups, head / heads * rows + item % rows, head % heads * shape.v_dim + i, value);
    };
    map_range(team, 0, shape.kv_lora_rank, at, put);
    // Swapping the two of a pair reverses a rotation.
    rotate_pairs(
        team, rotations.row<float>(item % rows), shape.rope_dim, true,
        [&](int i) { return at(shape.rope_offset() + (i ^ 1)); },
        [&](int i, float value) { put(shape.kv_lora_rank + (i ^ 1), value); });
  }
};

}  // namespace forerun
