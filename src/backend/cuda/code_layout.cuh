#pragma once

#include <cstdint>
#include <cstring>

#include "backend/cuda/low_bit_layout.cuh"
#include "backend/cuda/warp.cuh"
#include "ops/codes.h"
#include "ops/operands.h"

namespace forerun::cuda {

// Codes need no conversion to bf16: up to 8 bits, read as a bf16, are that integer times 2^-133. So one mask
// and one fma dequantise a pair. The stored steps make up for most of the factor, and the matmul's epilogue
// for the rest, kSumGain. All gains are powers of two, so they change no bit of a sum, unless a step reaches
// 2^27 or a product is below 2^-94.
constexpr float kSumGain = 0x1p32F;
constexpr float kLowGain = 1 / kSumGain;

// A 4-bit code of an odd output lies in the upper half of its byte, and is used there, 16 times too large.
HOST_DEVICE constexpr float step_gain(bool has_nibbles, int col) {
  return has_nibbles && col % 2 == 1 ? 0x1p97F : 0x1p101F;
}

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

  int bits = 0;
  int spans = 0;
  int zero = -1;
  int bytes = 0;
  bool has_table = false;
  bool has_floats = false;
  std::uint32_t table[4] = {};
  std::uint32_t minus_zeros = 0;  // the negated zero point, as the code of an even and of an odd output
  int quarter_steps[4] = {};      // step_at() of the first output, for each 16 inputs
  LowBitLayout low_bits;          // for Format::kLowBits, in place of all the above

  HOST_DEVICE static CodeLayout of(int bits, int span, int zero, bool has_table = false) {
    CodeLayout layout{bits, kGroupInputs / span, zero, 16 * 4 * CodeFormat{bits, span, zero}.words_of_group(),
                      has_table};
    layout.minus_zeros = 0x80008000U | greater(zero, 0) * (layout.has_nibbles() ? 0x100001U : 0x10001U);
    for (int i = 0; i < 4; ++i) layout.quarter_steps[i] = layout.step_at(0, i * layout.spans / 4);
    return layout;
  }

  static CodeLayout of(const CodeFormat& format) {
    FORERUN_CHECK(format.zero < 0 ||
                  (format.zero & (format.zero - 1)) == 0);  // so zero * step is exact in bf16
    CodeLayout layout = of(format.bits, format.span, format.zero, format.table != nullptr);
    layout.has_floats = format == kMxfp4;
    if (layout.has_table) std::memcpy(layout.table, format.table->data(), sizeof layout.table);
    return layout;
  }

  // Calls use(layout). For the types of most files, that layout is a constant, so its branches compile away.
  // They are Q4_K, Q6_K, and the two in one weight.
  __device__ void specialise(auto use) const {
    if (bits == 4 && spans == 2 && zero < 0 && !has_table) return use(of(4, 32, -1));
    if (bits == 6 && spans == 4 && zero == 32) return use(of(6, 16, 32));
    if (bits == 6 && spans == 4 && zero < 0) return use(of(6, 16, -1));
    use(*this);
  }

  // The same for each kind of LowBitLayout.
  __device__ void specialise_low_bits(auto use) const {
    using enum LowBitLayout::Kind;
    const auto use_as = [&](LowBitLayout::Kind kind) {
      CodeLayout own{.low_bits = low_bits};
      own.low_bits.kind = kind;
      use(own);
    };
    if (low_bits.kind == kTwoBits) return use_as(kTwoBits);
    if (low_bits.kind == kThreeBits) return use_as(kThreeBits);
    if (low_bits.kind == kShifted) return use_as(kShifted);
    low_bits.kind == kEights ? use_as(kEights) : use_as(kFours);
  }

  HOST_DEVICE bool has_nibbles() const { return bits == 4 && !has_table; }

  // An FP4 value placed in the lowest bits of bf16's exponent is 2^127 times too small, subnormal or not.
  __device__ float gain_of_step(int col) const {
    return has_floats ? 0x1p95F : step_gain(has_nibbles(), col);
  }

  // Calls visit(word, shift in it, mask, shift in the code) for each field of one code.
  HOST_DEVICE void for_each_field(int col, int input, auto visit) const {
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
    const float step = half(span) / gain_of_step(col);
    return zero < 0 ? half(spans + span) / kLowGain + step * code : step * (code - static_cast<float>(zero));
  }
};

}  // namespace forerun::cuda
