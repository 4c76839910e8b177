#pragma once

#include <cstdint>
#include <cstring>

#include "backend/cuda/warp.cuh"
#include "ops/codes.h"
#include "ops/operands.h"

namespace forerun::cuda {

// The layout of one group of kCodes weights for a warp's 16 outputs. All formats share one kernel, which
// branches on these numbers.
//
// A code is cut into fields of 8, 4, 2 or 1 bits, the widest lowest. For each bit there is a plane with a
// word for each lane, and a field's planes hold the lane's 16 pairs of codes in the order of its operands.
// The steps of each span follow, and then the lows unless they are multiples of the steps.
//
// In MXFP4 a lane's four words lie together, and one shift moves an FP4 value's bits to their places in bf16.
struct CodeLayout {
  static constexpr int kPlaneBytes = 4 * kWarp;
  static constexpr int kSpanBytes = 16 * sizeof(Bf16);
  static constexpr int kPairs = 16;
  // An FP4 value placed in the lowest bits of bf16's exponent is 2^127 times too small, subnormal or not. The
  // steps make up for most of that, and the epilogue for the rest.
  static constexpr float kFloatStepGain = 0x1p95F;
  static constexpr float kFloatSumGain = 0x1p32F;

  int bits = 0;
  int spans = 0;
  int zero = -1;
  int bytes = 0;
  bool has_table = false;
  bool has_floats = false;
  std::uint32_t table[4] = {};
  std::uint32_t shift = 0;    // for numbers_of(); it also subtracts the zero point
  int quarter_steps[4] = {};  // step_at() of the first output, for each 16 inputs

  HOST_DEVICE static CodeLayout of(int bits, int span, int zero, bool has_table = false) {
    CodeLayout layout{bits, kGroupInputs / span, zero, 16 * 4 * CodeFormat{bits, span, zero}.words_of_group(),
                      has_table};
    const int lift = (layout.has_bytes() ? 256 : 128) + greater(zero, 0);
    layout.shift = to_bf16(static_cast<float>(-lift)).bits * 0x10001U;
    for (int i = 0; i < 4; ++i) layout.quarter_steps[i] = layout.step_at(0, i * layout.spans / 4);
    return layout;
  }

  static CodeLayout of(const CodeFormat& format) {
    CodeLayout layout = of(format.bits, format.span, format.zero, format.table != nullptr);
    layout.has_floats = format == kMxfp4;
    if (layout.has_table) std::memcpy(layout.table, format.table->data(), sizeof layout.table);
    return layout;
  }

  // Calls use(layout). For Q4_K and Q6_K, the types of most files, that layout is a constant, so its branches
  // compile away.
  __device__ void specialise(auto use) const {
    if (bits == 4 && spans == 2 && zero < 0 && !has_table) return use(of(4, 32, -1));
    if (bits == 6 && spans == 4 && zero == 32) return use(of(6, 16, 32));
    use(*this);
  }

  HOST_DEVICE bool has_bytes() const { return bits == 8 || has_table; }  // code values take 8 bits

  // Calls visit(word, shift in it, mask, shift in the code) for each field of one code.
  __device__ void for_each_field(int col, int input, auto visit) const {
    const int lane = col % 16 / 2 * 4 + input % 8 / 2;
    const int pair = input / 8 * 2 + col % 2;
    if (has_floats) {
      const auto field = [&](int shift, std::uint32_t mask, int below) {
        visit(lane * 4 + pair / 4, (input % 2 * 16 + shift) % 32, mask, below);
      };
      if (pair % 4 == 3) return field(4, 3, 0), field(14, 1, 2), field(13, 1, 3);
      const int lowest = pair % 4 == 0 ? 6 : pair % 4 == 1 ? 0 : 10;
      return field(lowest, 7, 0), field(lowest + 9, 1, 3);
    }
    for (int width = 8, below = 0; width > 0; below += bits & width, width /= 2) {
      if ((bits & width) != 0)
        visit((below + pair * width / 16) * kWarp + lane, input % 2 * 16 + pair * width % 16,
              (1U << width) - 1, below);
    }
  }

  // The byte offset of a span's step. The low of span i lies where the step of span `spans` + i would.
  HOST_DEVICE int step_at(int col, int span) const {
    return bits * kPlaneBytes + span * kSpanBytes + col % 16 * 2;
  }

  __device__ std::uint32_t code_at(std::uint32_t place) const {
    return has_table ? table[place / 4] >> place % 4 * 8 & 255 : place;
  }
  __device__ std::uint32_t place_of(std::uint32_t code) const {
    std::uint32_t place = has_table ? 0 : code;
    while (place < 15 && code_at(place) != code) ++place;
    return place;
  }

  __device__ float value(const char* group, int col, int input) const {
    std::uint32_t place = 0;
    for_each_field(col, input, [&](int word, int shift, std::uint32_t mask, int below) {
      place |= (reinterpret_cast<const std::uint32_t*>(group)[word] >> shift & mask) << below;
    });
    const auto half = [&](int span) {
      return to_float(*reinterpret_cast<const Bf16*>(group + step_at(col, span)));
    };
    const int span = input * spans / kGroupInputs;
    const auto code = static_cast<float>(code_at(place));
    if (has_floats) return half(span) / kFloatStepGain * (code - static_cast<float>(zero));
    return zero < 0 ? half(spans + span) + half(span) * code : half(span) * (code - static_cast<float>(zero));
  }
};

}  // namespace forerun::cuda
