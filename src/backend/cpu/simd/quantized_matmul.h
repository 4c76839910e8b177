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
  static void round_to_bytes(const void* in, int groups, bool as_one, ByteGroup* out, int out_stride) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
    const float row_scale = as_one ? scale_of(in, 0, groups * kGroupSize) : 0;
    for (int group = 0; group < groups; ++group, out += out_stride) {
      Floats values[kGroupSize / S::kLanes];
      for (int i = 0; i < kGroupSize / S::kLanes; ++i)
        values[i] = S::activations(in, group * kGroupSize + i * S::kLanes);
      out->scale = as_one ? row_scale : scale_of(in, group * kGroupSize, (group + 1) * kGroupSize);
      const float inverse = out->scale > 1e-30F ? 1 / out->scale : 0;
      Floats sums{};
      for (Floats& value : values) {
        value = value * inverse + kRounder;
        sums += value - kRounder;
      }
      out->sum = S::sum_of(sums) * (as_one ? 1 : out->scale);
      std::uint32_t words[kGroupSize];
      __builtin_memcpy(words, values, sizeof words);
      for (int i = 0; i < kGroupSize; ++i) out->values[i] = static_cast<std::int8_t>(words[i]);
    }
  }

  static void multiply_panel(const MatmulTask& task, int panel, Floats (*sums)[kVectors]) {
    if (task.is_w8a8) return multiply_w8a8(task, panel, sums);
    task.bits == 4 ? multiply<4>(task, panel, sums) : multiply<8>(task, panel, sums);
  }

 private:
  static constexpr int kSteps = 8;
  static constexpr int kTileRows = Isa::kTileRows < 4 ? Isa::kTileRows : 4;
  static constexpr int kAheadBytes = 2048;

  static float scale_of(const void* in, int begin, int end) {
    Floats tops{};
    for (int i = begin; i < end; i += S::kLanes)
      tops = S::max(tops, S::max(S::activations(in, i), -S::activations(in, i)));
    return S::max_of(tops) / 127;
  }

  [[gnu::always_inline]] static void fetch_ahead(const Pair* words, std::size_t count) {
#pragma GCC unroll 32
    for (std::size_t line = 0; line < count * sizeof(Pair); line += 64)
      __builtin_prefetch(
          __builtin_bit_cast(const void*, __builtin_bit_cast(std::uintptr_t, words) + kAheadBytes + line), 0,
          2);
  }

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
  [[gnu::always_inline]] static void add_codes(const Pair* words, const ByteGroup* in, Ints* totals) {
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
  }

  template <int Bits, int Rows>
  [[gnu::always_inline]] static void add_group(const Pair* words, const ByteGroup* in,
                                               Floats (*sums)[kVectors], int v) {
    Ints totals[Rows] = {};
    add_codes<Bits, Rows>(words, in, totals);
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
        fetch_ahead(words, kGroupWords);
        int row = 0;
        for (; row + kTileRows <= rows; row += kTileRows)
          add_group<Bits, kTileRows>(words, in + row, sums + row, v);
        for (; row < rows; ++row) add_group<Bits, 1>(words, in + row, sums + row, v);
      }
    }
  }

  // The whole sum is an integer. It fits, since a group's share of the 128 goes before the next is added.
  [[gnu::noinline]] static void multiply_w8a8(const MatmulTask& task, int panel, Floats (*sums)[kVectors]) {
    constexpr int kGroupWords = 16 * S::kLanes;
    const int rows = task.rows;
    Ints totals[kVectors][kBlockRows];
    for (Ints* own : totals) __builtin_memset(own, 0, rows * sizeof *own);
    const auto* in = static_cast<const ByteGroup*>(task.in);
    const Pair* group = task.planes + std::int64_t{panel} * task.pairs * S::kLanes;
    for (const Pair* end = group + (task.pairs - 1) * S::kLanes; group != end;
         group += kGroupWords, in += rows) {
      for (int v = 0; v < kVectors; ++v) {
        const Pair* words = group + v * task.plane_pairs;
        fetch_ahead(words, kGroupWords);
        int row = 0;
        for (; row + kTileRows <= rows; row += kTileRows)
          add_codes<8, kTileRows>(words, in + row, totals[v] + row);
        for (; row < rows; ++row) add_codes<8, 1>(words, in + row, totals[v] + row);
        for (row = 0; row < rows; ++row) totals[v][row] -= 128 * static_cast<int>(in[row].sum);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const Floats scales = S::as_floats(S::words(group + v * task.plane_pairs));
      for (int row = 0; row < rows; ++row)
        sums[row][v] = __builtin_convertvector(totals[v][row], Floats) * in[row - rows].scale * scales;
    }
  }
};

}  // namespace forerun::cpu
