#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Products of bytes, summed exactly within a group and then scaled. Weights go in as two 4-bit halves, so
// that eight steps fit 16 bits: an 8-bit code's halves meet the same inputs, and 4-bit codes the next ones.
template <class Isa>
class QuantizedMatmul : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::Shorts;
  static constexpr int kVectors = Isa::kPanelVectors;

 public:
  static void round_to_bytes(const void* in, int groups, ByteGroup* out, int out_stride) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
    for (int group = 0; group < groups; ++group, out += out_stride) {
      Floats values[kGroupSize / S::kLanes];
      Floats tops{};
      for (int i = 0; i < kGroupSize / S::kLanes; ++i) {
        values[i] = S::activations(in, group * kGroupSize + i * S::kLanes);
        tops = S::max(tops, S::max(values[i], -values[i]));
      }
      out->scale = S::max_of(tops) / 127;
      const float inverse = out->scale > 1e-30F ? 1 / out->scale : 0;
      Floats sums{};
      for (Floats& value : values) {
        value = value * inverse + kRounder;
        sums += value - kRounder;
      }
      out->sum = S::sum_of(sums) * out->scale;
      std::uint32_t words[kGroupSize];
      __builtin_memcpy(words, values, sizeof words);
      for (int i = 0; i < kGroupSize; ++i) out->values[i] = static_cast<std::int8_t>(words[i]);
    }
  }

  static void multiply_panel(const MatmulTask& task, int panel, Floats (*sums)[kVectors]) {
    task.bits == 4 ? multiply<4>(task, panel, sums) : multiply<8>(task, panel, sums);
  }

 private:
  static constexpr int kSteps = 8;
  static constexpr int kTileRows = Isa::kTileRows < 4 ? Isa::kTileRows : 4;
  static constexpr int kAheadBytes = 2048;

  [[gnu::always_inline]] static Shorts byte_products(Words codes, const std::int8_t* four) {
    const Words x = Words{} + S::template load<std::uint32_t>(four);
    if constexpr (requires { Isa::byte_products(codes, x); }) {
      return Isa::byte_products(codes, x);
    } else {
      const auto a = __builtin_bit_cast(Shorts, codes);
      return (a & 0xff) * (__builtin_bit_cast(Shorts, x << 8) >> 8) +
             (a >> 8) * (__builtin_bit_cast(Shorts, x) >> 8);
    }
  }

  [[gnu::always_inline]] static Ints add_neighbours(Shorts sums) {
    if constexpr (requires { Isa::add_neighbours(sums); }) {
      return Isa::add_neighbours(sums);
    } else {
      return (__builtin_bit_cast(Ints, __builtin_bit_cast(Words, sums) << 16) >> 16) +
             (__builtin_bit_cast(Ints, sums) >> 16);
    }
  }

  // One group of one vector of outputs.
  template <int Bits, int Rows>
  [[gnu::always_inline]] static void add_group(const Pair* words, const ByteGroup* in,
                                               Floats (*sums)[kVectors], int v) {
    Ints totals[Rows] = {};
#pragma GCC unroll 2
    for (int part = 0; part < Bits / 4; ++part) {
      Shorts lower[Rows] = {};
      Shorts upper[Rows] = {};
#pragma GCC unroll 2
      for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        const Words codes = S::words(words + step * S::kLanes);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          const std::int8_t* x = in[row].values + step * (32 / Bits);
          lower[row] += byte_products(codes & 0x0f0f0f0fU, x);
          upper[row] += byte_products(codes >> 4 & 0x0f0f0f0fU, Bits == 4 ? x + 4 : x);
        }
      }
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row)
        totals[row] += add_neighbours(lower[row]) + add_neighbours(upper[row]) * (Bits == 4 ? 1 : 16);
    }
    const Words grid = S::words(words + 2 * Bits * S::kLanes);
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const Floats offset = Isa::fma(S::upper(grid), S::all(in[row].sum), sums[row][v]);
      sums[row][v] =
          Isa::fma(__builtin_convertvector(totals[row], Floats), S::lower(grid) * in[row].scale, offset);
    }
  }

  template <int Bits>
  [[gnu::noinline]] static void multiply(const MatmulTask& task, int panel, Floats (*sums)[kVectors]) {
    constexpr int kGroupWords = (2 * Bits + 1) * S::kLanes;
    const int rows = task.rows;
    const auto* in = static_cast<const ByteGroup*>(task.in);
    const Pair* group = task.planes + std::int64_t{panel} * task.pairs * S::kLanes;
    for (const Pair* end = group + task.pairs * S::kLanes; group != end; group += kGroupWords, in += rows) {
      for (int v = 0; v < kVectors; ++v) {
        const Pair* words = group + v * task.plane_pairs;
#pragma GCC unroll 32
        for (std::size_t line = 0; line < kGroupWords * sizeof(Pair); line += 64)
          __builtin_prefetch(
              __builtin_bit_cast(const void*, __builtin_bit_cast(std::uintptr_t, words) + kAheadBytes + line),
              0, 2);
        int row = 0;
        for (; row + kTileRows <= rows; row += kTileRows)
          add_group<Bits, kTileRows>(words, in + row, sums + row, v);
        for (; row < rows; ++row) add_group<Bits, 1>(words, in + row, sums + row, v);
      }
    }
  }
};

}  // namespace forerun::cpu
