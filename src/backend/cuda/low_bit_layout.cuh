#pragma once

#include <cstdint>

#include "backend/cuda/warp.cuh"
#include "ops/codes.h"

namespace forerun::cuda {

// The layout of GGUF's types below 4 bits, which keep about the size that they have in the file: IQ1 to IQ3,
// Q2_K and Q3_K. A warp's slice of a tile is two groups, and then the fp16 units of its 16 outputs.
//
// A group is some planes with a word for each lane, and then a bit field for each lane. Each lane *owns* 32
// inputs of one output: the field has their factors, and a grid's index planes have their indices. The lane
// looks those up, and exchanges the results with its three neighbours. The planes of codes and of signs are
// already in the order of the lane's operands.
struct LowBitLayout {
  enum class Kind {
    kTwoBits,    // Q2_K: planes as in CodeLayout. A factor is a byte, with the step's below the low's.
    kThreeBits,  // Q3_K: the same planes, and factors around 32
    kShifted,    // IQ1: a plane of indices. A bit for each row or each field picks one of two sets of values.
    kEights,     // IQ2: a plane of indices, and one of signs
    kFours,      // IQ3: two planes of indices, and one of signs
  };

  static constexpr int kPlaneBytes = 4 * kWarp;
  static constexpr int kOwnedInputs = 32;
  static constexpr int kMaxGridRows = 2048;
  static constexpr int kMaxSliceBytes = 896;  // of Q3_K and IQ3_S
  static constexpr int kShiftedZero = 16;     // the zero point of IQ1's codes, which count eighths

  Kind kind = Kind::kTwoBits;
  int planes = 0;
  // A field has the indices' bits above the eighth, then IQ1's choices, and then one or two factors.
  int field_bits = 0;
  int high_bits = 0;
  int choice_at = 0;
  int choice_stride = 0;  // 0 if one choice serves all rows
  int factor_at[2] = {};  // for each 16 inputs
  int factor_bits = 0;
  // A step is (factor * factor_gain + factor_offset) * unit * unit_gain.
  float factor_gain = 0;
  float factor_offset = 0;
  float unit_gain = 0;
  std::uint32_t minus_zeros = 0;  // as in CodeLayout
  // The IQ type's codebook. A row has a nibble for each value, which indexes the eight bytes of `codes`.
  const std::uint32_t* grid = nullptr;
  int grid_rows = 0;
  std::uint32_t codes[2] = {};

  HOST_DEVICE int group_bytes() const { return planes * kPlaneBytes + field_bits * kWarp / 8; }
  HOST_DEVICE int unit_bytes() const { return kind == Kind::kTwoBits ? 4 : 2; }
  HOST_DEVICE int slice_bytes() const { return 2 * group_bytes() + 16 * unit_bytes(); }

  // The lane that owns an input of a group.
  HOST_DEVICE static int owner(int col, int input) {
    return col % 16 / 2 * 4 + input / kOwnedInputs * 2 + col % 2;
  }
  HOST_DEVICE static int col_of_owner(int lane) { return lane / 4 * 2 + lane % 2; }
};

}  // namespace forerun::cuda
