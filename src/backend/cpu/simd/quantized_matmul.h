#pragma once

#include "backend/cpu/simd/byte_products.h"
#include "backend/cpu/simd/byte_rows.h"
#include "backend/cpu/simd/prefetcher.h"

namespace forerun::cpu {

// The matmul for int8, int4 and W8A8 weights. A group's byte products are summed exactly, then scaled.
template <class Isa>
class QuantizedMatmul : Simd<Isa> {
  using S = Simd<Isa>;
  using B = ByteProducts<Isa>;
  using typename S::Floats;
  using typename S::Words;
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::Shorts;
  static constexpr int kVectors = Isa::kPanelVectors;

 public:
  template <int Bits>
  [[gnu::noinline]] static void add_codes(const MatmulTask& task, const Pair* panel,
                                          Floats (*sums)[kVectors]) {
    for_each_group<Bits == 4 ? Precision::kInt4 : Precision::kInt8, 2 * Bits + 1>(
        task, panel, [sums](int row, int v, Ints products, Words grid, const ByteGroup& in) {
          sums[row][v] = ByteRows<Isa>::add_group(sums[row][v], products, grid, in);
        });
  }

  [[gnu::noinline]] static void add_w8a8(const MatmulTask& task, const Pair* panel,
                                         Floats (*sums)[kVectors]) {
    for_each_group<Precision::kW8A8, 16>(
        task, panel, [sums](int row, int v, Ints products, Words, const ByteGroup&) {
          sums[row][v] =
              S::as_floats(__builtin_bit_cast(Words, sums[row][v]) + __builtin_bit_cast(Words, products));
        });
    ByteRows<Isa>::scale_products(task, panel, sums);
  }

 private:
  static constexpr int kSteps = kGroupSize / 4;
  static constexpr int kTileRows = S::kHasByteDot ? 4 : 8;
  static constexpr int kTileVectors = S::kHasByteDot ? kVectors : 1;

  template <int Rows>
  using Products = Ints[Rows][kTileVectors];

  template <Precision Format>
  [[gnu::always_inline]] static Words codes_at(const Pair* words, int step) {
    if (Format != Precision::kInt4) return S::words(words + step * S::kLanes);
    return S::words(words + step / 2 * S::kLanes) >> step % 2 * 4 & 0x0f0f0f0fU;
  }

  // Without a byte dot product. The activations' scale lets one step of 8-bit codes fit 16 bits, and all
  // steps of 4-bit ones. W8A8's scale does not, so its codes' low 7 bits and top bit are multiplied
  // separately.
  template <Precision Format, int Rows>
  [[gnu::always_inline]] static void multiply(const Pair* words, std::int64_t /*plane_pairs*/,
                                              const ByteGroup* in, Products<Rows>& totals) {
    Shorts shorts[Rows] = {};
#pragma GCC unroll 16
    for (int step = 0; step < kSteps; ++step) {
      const Words codes = codes_at<Format>(words, step);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const std::int8_t* x = in[row].values + 4 * step;
        if constexpr (Format == Precision::kInt4) {
          B::add_to(shorts[row], B::of(codes, x));
        } else if constexpr (Format == Precision::kInt8) {
          B::add_to(totals[row][0], B::add_neighbours(B::of(codes, x)));
        } else {
          B::add_to(totals[row][0], B::add_neighbours(B::of(codes & 0x7f7f7f7fU, x)) +
                                        B::add_neighbours(B::of(codes & 0x80808080U, x)));
        }
      }
    }
    if constexpr (Format != Precision::kInt4) return;
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) totals[row][0] = B::add_neighbours(shorts[row]);
  }

  template <Precision Format, int Rows>
    requires S::kHasByteDot
  [[gnu::always_inline]] static void multiply(const Pair* words, std::int64_t plane_pairs,
                                              const ByteGroup* in, Products<Rows>& totals) {
#pragma GCC unroll 16
    for (int step = 0; step < kSteps; ++step) {
      Words codes[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) codes[v] = codes_at<Format>(words + v * plane_pairs, step);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Words x = B::spread(in[row].values + 4 * step);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) totals[row][v] = Isa::byte_dot(codes[v], x, totals[row][v]);
      }
    }
  }

  // Multiplies the rows from `row` on in tiles of `Rows`, and the remainder in tiles of half the size.
  template <Precision Format, int Rows, class Take>
  [[gnu::always_inline]] static void multiply_rows(const MatmulTask& task, const Pair* words,
                                                   const ByteGroup* in, int row, int first_vector,
                                                   Prefetcher<Isa, kTileVectors>& prefetcher, Take take) {
    for (; row + Rows <= task.rows; row += Rows) {
      prefetcher.advance(Rows);
      Products<Rows> totals = {};
      multiply<Format, Rows>(words, task.plane_pairs, in + row, totals);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        constexpr int kCodeWords = Format == Precision::kInt4 ? kSteps / 2 : kSteps;
        const Words grid = S::words(words + v * task.plane_pairs + kCodeWords * S::kLanes);
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) take(row + i, first_vector + v, totals[i][v], grid, in[row + i]);
      }
    }
    if constexpr (Rows > 1)
      multiply_rows<Format, Rows / 2>(task, words, in, row, first_vector, prefetcher, take);
  }

  // Calls take(row, vector, products, the vector's steps and lows, the row's group).
  template <Precision Format, int GroupWords, class Take>
  [[gnu::always_inline]] static void for_each_group(const MatmulTask& given, const Pair* group, Take take) {
    const MatmulTask task = given;
    const auto* in = static_cast<const ByteGroup*>(task.in);
    Prefetcher<Isa, kTileVectors> prefetcher(task.plane_pairs, GroupWords, task.rows);
    for (int left = task.pairs / GroupWords; left > 0;
         --left, group += GroupWords * S::kLanes, in += task.rows) {
      for (int first = 0; first < kVectors; first += kTileVectors) {
        const Pair* words = group + first * task.plane_pairs;
        prefetcher.start(words);
        multiply_rows<Format, kTileRows>(task, words, in, 0, first, prefetcher, take);
      }
    }
  }
};

}  // namespace forerun::cpu
