#pragma once

#include "backend/cpu/simd/byte_products.h"

namespace forerun::cpu {

// The matmul for kCodes weights. Each group's codes are unpacked to bytes in the L1 cache, so that all
// formats share the loops that multiply.
template <class Isa>
class CodedMatmul : Simd<Isa> {
  using S = Simd<Isa>;
  using B = ByteProducts<Isa>;
  using typename S::Floats;
  using typename S::Words;
  using Ints = typename Isa::Ints;
  static constexpr int kVectors = Isa::kPanelVectors;
  static constexpr int kSteps = kGroupSize / 4;

 public:
  static void add(const MatmulTask& task, const Pair* panel, Floats (*sums)[kVectors]) {
    if constexpr (!S::kHasByteDot) {
      if (task.codes.bits < 8 && task.codes.table == nullptr) {
        return task.codes.span == 16 ? add_groups<16, true>(task, panel, sums)
                                     : add_groups<32, true>(task, panel, sums);
      }
    }
    task.codes.span == 16 ? add_groups<16, false>(task, panel, sums)
                          : add_groups<32, false>(task, panel, sums);
  }

 private:
  struct Grid {
    Floats step;
    Floats low;
  };

  // With `Narrow`, four steps' products fit 16 bits.
  template <int Span, bool Narrow>
  [[gnu::noinline]] static void add_groups(const MatmulTask& given, const Pair* group,
                                           Floats (*sums)[kVectors]) {
    const MatmulTask task = given;
    const CodeWords layout = task.codes;
    const auto* in = static_cast<const ByteGroup*>(task.in);
    const Floats minus_zero = S::all(static_cast<float>(-layout.zero));
    for (int left = task.pairs / layout.group_words; left > 0;
         --left, group += layout.group_words * S::kLanes, in += task.rows) {
      for (int v = 0; v < kVectors; ++v) {
        const Pair* words = group + v * task.plane_pairs;
        for (int word = 0; word < layout.group_words; word += 4)
          S::fetch_ahead(words + word * S::kLanes, 4 * sizeof(Words));
        Words room[kSteps];
        const Pair* codes = layout.bits == 8 ? words : spread(layout, words, room);
        Grid grids[kGroupSize / Span];
#pragma GCC unroll 4
        for (int i = 0; i < kGroupSize / Span; ++i) {
          const Words halves =
              S::words(words + (2 * layout.bits + (layout.zero < 0 ? i : i / 2)) * S::kLanes);
          const Floats step = layout.zero < 0 || i % 2 == 0 ? S::lower(halves) : S::upper(halves);
          grids[i] = {step, layout.zero < 0 ? S::upper(halves) : step * minus_zero};
        }
        int row = 0;
        for (; row + 4 <= task.rows; row += 4)
          multiply<Span, Narrow, 4>(codes, grids, in + row, sums + row, v);
        for (; row < task.rows; ++row) multiply<Span, Narrow, 1>(codes, grids, in + row, sums + row, v);
      }
    }
  }

  template <int Span, bool Narrow, int Rows>
  [[gnu::always_inline]] static void multiply(const Pair* codes, const Grid* grids, const ByteGroup* in,
                                              Floats (*sums)[kVectors], int v) {
#pragma GCC unroll 4
    for (int span = 0; span < kGroupSize / Span; ++span) {
      Ints totals[Rows] = {};
      float inputs[Rows] = {};
      for (int quarter = span * Span / 16; quarter < (span + 1) * Span / 16; ++quarter) {
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          totals[row] =
              add_16<Narrow>(totals[row], codes + 4 * quarter * S::kLanes, in[row].values + 16 * quarter);
          inputs[row] += in[row].quarter_sums[quarter];
        }
      }
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        sums[row][v] = Isa::fma(__builtin_convertvector(totals[row], Floats),
                                grids[span].step * in[row].half_scales[span * Span / 32],
                                Isa::fma(grids[span].low, S::all(inputs[row]), sums[row][v]));
      }
    }
  }

  template <bool Narrow>
  [[gnu::always_inline]] static Ints add_16(Ints total, const Pair* codes, const std::int8_t* x) {
    [[maybe_unused]] typename Isa::Shorts shorts{};
#pragma GCC unroll 4
    for (int step = 0; step < 4; ++step) {
      const Words four = S::words(codes + step * S::kLanes);
      if constexpr (S::kHasByteDot) {
        total = Isa::byte_dot(four, B::spread(x + 4 * step), total);
      } else if constexpr (Narrow) {
        B::add_to(shorts, B::of(four, x + 4 * step));
      } else {
        B::add_to(total, B::add_neighbours(B::of(four, x + 4 * step)));
      }
    }
    if constexpr (Narrow) total += B::add_neighbours(shorts);
    return total;
  }

  [[gnu::noinline]] static const Pair* spread(const CodeWords& layout, const Pair* words, Words* room) {
    switch (layout.bits) {
      case 2:
        spread_fields<2, 0>(words, room);
        break;
      case 3:
        spread_fields<2, 1>(words, room);
        break;
      case 4:
        spread_fields<4, 0>(words, room);
        break;
      case 5:
        spread_fields<4, 1>(words, room);
        break;
      default:
        spread_fields<4, 2>(words, room);
    }
    for (int step = 0; step < kSteps && layout.table != nullptr; ++step)
      room[step] = look_up(layout.table, room[step]);
    return reinterpret_cast<const Pair*>(room);
  }

  template <int Low, int High>
  [[gnu::always_inline]] static void spread_fields(const Pair* words, Words* __restrict room) {
#pragma GCC unroll 16
    for (int step = 0; step < kSteps; ++step) {
      Words codes =
          S::words(words + step * Low / 8 * S::kLanes) >> step * Low % 8 & 0x01010101U * ((1U << Low) - 1);
      if constexpr (High > 0) {
        const Words high = S::words(words + (2 * Low + step * High / 8) * S::kLanes);
        const int shift = step * High % 8 - Low;
        codes |= (shift < 0 ? high << -shift : high >> shift) & 0x01010101U * (((1U << High) - 1) << Low);
      }
      room[step] = codes;
    }
  }

  static Words look_up(const std::uint8_t* table, Words places) {
    if constexpr (requires { Isa::look_up(table, places); }) {
      return Isa::look_up(table, places);
    } else {
      std::uint8_t bytes[sizeof(Words)];
      __builtin_memcpy(bytes, &places, sizeof bytes);
      for (std::uint8_t& byte : bytes) byte = table[byte];
      return S::template load<Words>(bytes);
    }
  }
};

}  // namespace forerun::cpu
