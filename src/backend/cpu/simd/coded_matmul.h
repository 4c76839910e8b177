#pragma once

#include "backend/cpu/simd/byte_products.h"
#include "backend/cpu/simd/code_scales.h"
#include "backend/cpu/simd/grid_codes.h"
#include "backend/cpu/simd/prefetcher.h"

namespace forerun::cpu {

// The matmul for kCodes weights. Each group's codes are unpacked to bytes in the L1 cache, so that all
// formats share the loops that multiply. For a few rows, Q2_K skips that detour, and with a byte dot product
// so do Q4_0, Q4_K and Q6_K. cpu/coded_arithmetic.h repeats its arithmetic for a GPU.
template <class Isa>
class CodedMatmul : Simd<Isa> {
  using S = Simd<Isa>;
  using B = ByteProducts<Isa>;
  using typename S::Floats;
  using typename S::Words;
  using Ints = typename Isa::Ints;
  static constexpr int kVectors = Isa::kPanelVectors;
  static constexpr int kSteps = kGroupSize / 4;
  static constexpr int kTileRows = 4;
  static constexpr int kTileVectors = S::kHasByteDot ? kVectors : 1;

 public:
  static void add(const MatmulTask& task, const Pair* panel, Floats (*sums)[kVectors]) {
    if (task.rows <= kTileRows && task.codes.bits == 2 && task.codes.span == 16 && task.codes.zero < 0)
      return add_groups<Form{16, false, !S::kHasByteDot, 2}>(task, panel, sums);
    if constexpr (!S::kHasByteDot) {
      if (task.codes.bits < 8 && task.codes.table == nullptr) return add_format<true>(task, panel, sums);
    } else if (const CodeWords& codes = task.codes; task.rows <= kTileRows && codes.table == nullptr) {
      if (codes.bits == 4 && codes.span == 32) {
        return codes.zero >= 0 ? add_groups<Form{32, true, false, 4}>(task, panel, sums)
                               : add_groups<Form{32, false, false, 4}>(task, panel, sums);
      }
      if (codes.bits == 6 && codes.span == 16 && codes.zero >= 0)
        return add_groups<Form{16, true, false, 6}>(task, panel, sums);
    }
    add_format<false>(task, panel, sums);
  }

 private:
  struct Form {
    int span;
    bool has_zero;
    bool narrow;          // four steps' products fit 16 bits
    int packed_bits = 0;  // if not 0, the codes have this width and are unpacked in registers
  };

  // The codes of one group of a tile's vectors, ready to multiply.
  struct Unpacked {
    const Pair* codes[kTileVectors];
    Words room[kTileVectors][kSteps];
  };

  template <Form F>
  using Scales = CodeScales<Isa, F.span, !F.has_zero>;

  template <bool Narrow>
  static void add_format(const MatmulTask& task, const Pair* panel, Floats (*sums)[kVectors]) {
    const bool has_zero = task.codes.zero >= 0;
    const auto add =
        task.codes.span == 16
            ? (has_zero ? add_groups<Form{16, true, Narrow}> : add_groups<Form{16, false, Narrow}>)
            : (has_zero ? add_groups<Form{32, true, Narrow}> : add_groups<Form{32, false, Narrow}>);
    add(task, panel, sums);
  }

  template <Form F>
  [[gnu::noinline]] static void add_groups(const MatmulTask& given, const Pair* block,
                                           Floats (*sums)[kVectors]) {
    const MatmulTask task = given;
    const CodeWords layout = task.codes;
    const auto* in = static_cast<const ByteGroup*>(task.in);
    // Prefetches are paced in units of one row times half a group. Unpacking a vector counts as two.
    const int unpacking = layout.bits == 8 || F.packed_bits > 0 ? 0 : 2;
    const int group_words = (layout.block_words + layout.block_groups - 1) / layout.block_groups;
    Prefetcher<Isa, kTileVectors> prefetcher(task.plane_pairs, group_words,
                                             2 * task.rows + kTileVectors * unpacking);
    Unpacked weights;
    Scales<F> scales;
    const bool has_grid = F.packed_bits == 0 && layout.grid.rows != nullptr;
    GridCodes<Isa> grids[kVectors];
    for (int left = task.pairs / layout.block_words; left > 0;
         --left, block += layout.block_words * S::kLanes) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Pair* words = block + v * task.plane_pairs;
        if (has_grid) grids[v].unpack(layout, words);
        has_grid ? scales.unpack_odd_factors(words, v) : scales.unpack(layout.factor_bits, words, v);
      }
      for (int group = 0; group < layout.block_groups; ++group, in += task.rows) {
        const auto* own = scales.spans + group * scales.kGroupSpans;
        for (int first = 0; first < kVectors; first += kTileVectors) {
          const Pair* plane = block + first * task.plane_pairs;
          const Pair* words = plane + (layout.scale_words + group * 2 * layout.bits) * S::kLanes;
          prefetcher.start(plane + group * group_words * S::kLanes);
#pragma GCC unroll 4
          for (int v = 0; v < kTileVectors; ++v, words += task.plane_pairs) {
            prefetcher.advance(unpacking);
            weights.codes[v] = unpacking == 0 ? words
                               : has_grid     ? grids[first + v].spread(layout, group, weights.room[v])
                                              : spread(layout.bits, layout.table, words, weights.room[v]);
          }
          int row = 0;
          for (; row + kTileRows <= task.rows; row += kTileRows)
            multiply<F, kTileRows>(weights, own, in + row, sums + row, first, prefetcher);
          for (; row < task.rows; ++row)
            multiply<F, 1>(weights, own, in + row, sums + row, first, prefetcher);
        }
      }
    }
  }

  // Scaling takes the same execution units as the byte products, so it is kept short. The zero point's share
  // is the integer sum's starting value, and two spans of 16 inputs share one multiplication by the
  // activations' scale.
  template <Form F, int Rows>
  [[gnu::always_inline]] static void multiply(const Unpacked& weights,
                                              const typename Scales<F>::OfSpan* scales, const ByteGroup* in,
                                              Floats (*sums)[kVectors], int first,
                                              Prefetcher<Isa, kTileVectors>& prefetcher) {
    constexpr int kSpans = 32 / F.span;
#pragma GCC unroll 1
    for (int half = 0; half < 2; ++half) {
      prefetcher.advance(Rows);
      Floats scaled[Rows][kTileVectors];
#pragma GCC unroll 2
      for (int i = 0; i < kSpans; ++i) {
        const int span = half * kSpans + i;
        Ints totals[Rows][kTileVectors];
        for_each<Rows>(
            [&](int row, int v) { totals[row][v] = Ints{} + (F.has_zero ? in[row].span_offsets[span] : 0); });
#pragma GCC unroll 2
        for (int input = 0; input < F.span; input += 16)
          add_16<F>(weights, in, half, i * F.span + input, totals);
        for_each<Rows>([&](int row, int v) {
          const auto products = __builtin_convertvector(totals[row][v], Floats);
          const Floats step = scales[span][0][first + v];
          scaled[row][v] = i == 0 ? products * step : Isa::fma(products, step, scaled[row][v]);
        });
      }
      for_each<Rows>([&](int row, int v) {
        Floats sum = sums[row][first + v];
#pragma GCC unroll 2
        for (int i = 0; i < (F.has_zero ? 0 : kSpans); ++i)
          sum = Isa::fma(scales[half * kSpans + i][Scales<F>::kKinds - 1][first + v],
                         S::all(in[row].span_sums[half * kSpans + i]), sum);
        scaled[row][v] = Isa::fma(scaled[row][v], S::all(in[row].half_scales[half]), sum);
      });
      for_each<Rows>([&](int row, int v) { sums[row][first + v] = scaled[row][v]; });
    }
  }

  template <int Rows>
  [[gnu::always_inline, gnu::flatten]] static void for_each(auto visit) {
#pragma GCC unroll 16
    for (int i = 0; i < Rows * kTileVectors; ++i) visit(i / kTileVectors, i % kTileVectors);
  }

  // Adds the products of the 16 inputs from `input` on, in one half of the group.
  template <Form F, int Rows>
  [[gnu::always_inline]] static void add_16(const Unpacked& weights, const ByteGroup* in, int half, int input,
                                            Ints (&totals)[Rows][kTileVectors]) {
    constexpr int kLowBits = F.packed_bits == 0 ? 8 : F.packed_bits == 2 ? 2 : 4;
    [[maybe_unused]] typename Isa::Shorts shorts[Rows] = {};
#pragma GCC unroll 4
    for (int step = 0; step < 4; ++step) {
#pragma GCC unroll 16
      for (int i = 0; i < Rows * kTileVectors; ++i) {
        const int row = i / kTileVectors;
        const Words codes = codes_at<kLowBits, F.packed_bits % kLowBits>(weights.codes[i % kTileVectors],
                                                                         half, input / 4 + step);
        const std::int8_t* x = in[row].values + 32 * half + input + 4 * step;
        Ints& total = totals[row][i % kTileVectors];
        if constexpr (S::kHasByteDot) {
          total = Isa::byte_dot(codes, B::spread(x), total);
        } else if constexpr (F.narrow) {
          B::add_to(shorts[row], B::of(codes, x));
        } else {
          B::add_to(total, B::add_neighbours(B::of(codes, x)));
        }
      }
    }
    if constexpr (!F.narrow) return;
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) totals[row][0] += B::add_neighbours(shorts[row]);
  }

  [[gnu::noinline]] static const Pair* spread(int bits, const std::uint8_t* table, const Pair* words,
                                              Words* room) {
    switch (bits) {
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
    for (int step = 0; step < kSteps && table != nullptr; ++step) room[step] = S::look_up(table, room[step]);
    return reinterpret_cast<const Pair*>(room);
  }

  // The codes of four inputs in one half of a group, from their fields of `Low` and `High` bits.
  template <int Low, int High>
  [[gnu::always_inline]] static Words codes_at(const Pair* words, int half, int step) {
    const Words low = S::words(words + (half * Low + step * Low / 8) * S::kLanes);
    Words codes = low >> step * Low % 8 & 0x01010101U * ((1U << Low) - 1);
    if constexpr (High > 0) {
      const Words high = S::words(words + (2 * Low + half * High + step * High / 8) * S::kLanes);
      const int shift = step * High % 8 - Low;
      codes |= (shift < 0 ? high << -shift : high >> shift) & 0x01010101U * (((1U << High) - 1) << Low);
    }
    return codes;
  }

  template <int Low, int High>
  [[gnu::always_inline]] static void spread_fields(const Pair* words, Words* __restrict room) {
#pragma GCC unroll 16
    for (int step = 0; step < kSteps; ++step) room[step] = codes_at<Low, High>(words, step / 8, step % 8);
  }
};

}  // namespace forerun::cpu
