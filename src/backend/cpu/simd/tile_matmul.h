#pragma once

#include "backend/cpu/simd/byte_rows.h"
#include "backend/cpu/simd/fp8_block.h"

namespace forerun::cpu {

constexpr int kTileWords = 16;  // the words in a line of a tile, and the most lines in a tile

// The matmul on AMX. It serves every row count, because AMX rounds sums in its own way. Sixteen steps of a
// plane already form a tile of weights. Isa::Tiles has AMX's instructions on registers 0 to 7:
//   configure(lines)          how many each register has; zeroes them all
//   load<R>, store<R>, zero<R>
//   dot_pairs<C, A, B>        C += A B, in bf16
//   dot_bytes<C, A, B>        the same for signed bytes A and unsigned bytes B
template <class Isa>
class TileMatmul : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  using Tiles = typename Isa::Tiles;
  using Sums = Floats[2];
  static_assert(Isa::kPanelVectors == 2 && S::kLanes == kTileWords);

 public:
  static void add_bf16(const MatmulTask& task, const Pair* panel, Sums* sums) {
    for_each_band(task, [&](Band band) {
      band.add_pairs(task, 0, {panel, task.plane_pairs}, task.pairs, band.first == 0);
      band.take(sums + band.first);
    });
  }

  static void add_fp8(const MatmulTask& task, const Pair* panel, Sums* sums) {
    for_each_band(task, [&](Band band) {
      Sums parts[kBandRows];
      for (Fp8Block<Isa> block(task, panel); block.widen_next();) {
        band.add_pairs(task, block.first_pair, {block.weights[0], block.kPlanePairs}, block.pairs, false);
        band.take(parts);
        block.add_scaled(parts, band.rows, sums + band.first);
      }
    });
  }

  // A group is scaled while the next is multiplied.
  template <int Bits>
  static void add_codes(const MatmulTask& task, const Pair* panel, Sums* sums) {
    constexpr int kGroupPairs = (2 * Bits + 1) * S::kLanes;
    const int groups = task.pairs / (2 * Bits + 1);
    for_each_band(task, [&](Band band) {
      const ByteGroup* in = static_cast<const ByteGroup*>(task.in) + band.first;
      Sums products[kBandRows];
      Words bytes[2][2][kTileWords];
      const auto codes_of = [&](int group) {
        const Planes stored{panel + group * kGroupPairs, task.plane_pairs};
        if (band.first == 0) stored.fetch_ahead(kGroupPairs);
        return Bits == 8 ? stored : stored.unpack(bytes[group % 2]);
      };
      Planes codes = codes_of(0);
      for (int group = 0; group <= groups; ++group) {
        if (group > 0) band.take(products);
        if (group < groups) band.template add<true>(in[group * task.rows].values, sizeof *in, codes);
        if (group + 1 < groups) codes = codes_of(group + 1);
        if (group > 0)
          scale({panel + group * kGroupPairs - S::kLanes, task.plane_pairs}, in + (group - 1) * task.rows,
                products, band.rows, sums + band.first);
      }
    });
  }

  static void add_w8a8(const MatmulTask& task, const Pair* panel, Sums* sums) {
    for_each_band(task, [&](Band band) {
      const ByteGroup* in = static_cast<const ByteGroup*>(task.in) + band.first;
      for (int word = 0; word < task.pairs - 1; word += kTileWords, in += task.rows) {
        const Planes codes{panel + word * S::kLanes, task.plane_pairs};
        if (band.first == 0) codes.fetch_ahead(kTilePairs);
        band.template add<true>(in->values, sizeof *in, codes);
      }
      band.take(sums + band.first);
    });
    ByteRows<Isa>::scale_products(task, panel, sums);
  }

 private:
  static constexpr int kBandRows = 2 * kTileWords;
  static constexpr int kTilePairs = kTileWords * S::kLanes;

  struct Planes {
    const Pair* first;
    std::int64_t apart;

    [[gnu::always_inline]] void fetch_ahead(int pairs) const {
      S::fetch_ahead(first, pairs * sizeof(Pair), 4096);
      S::fetch_ahead(first + apart, pairs * sizeof(Pair), 4096);
    }

    Planes unpack(Words (&bytes)[2][kTileWords]) const {
#pragma GCC unroll 16
      for (int i = 0; i < kTileWords; ++i) {
        const Words codes = S::words(first + i / 8 * apart + i % 8 * S::kLanes);
        bytes[i / 8][i % 8 * 2] = codes & 0x0f0f0f0fU;
        bytes[i / 8][i % 8 * 2 + 1] = codes >> 4 & 0x0f0f0f0fU;
      }
      return {reinterpret_cast<const Pair*>(bytes), kTilePairs};
    }
  };

  // Up to two tiles of rows. Registers 0 to 3 have their sums, 4 and 5 their inputs, 6 and 7 the weights.
  struct Band {
    int first;
    int rows;

    template <bool Bytes, int C, int A, int B>
    [[gnu::always_inline]] static void dot() {
      Bytes ? Tiles::template dot_bytes<C, A, B>() : Tiles::template dot_pairs<C, A, B>();
    }

    template <bool Bytes>
    [[gnu::always_inline]] void add(const void* in, std::int64_t stride, Planes weights) const {
      Tiles::template load<4>(in, stride);
      Tiles::template load<6>(weights.first, sizeof(Words));
      dot<Bytes, 0, 4, 6>();
      Tiles::template load<7>(weights.first + weights.apart, sizeof(Words));
      dot<Bytes, 1, 4, 7>();
      if (rows <= kTileWords) return;
      Tiles::template load<5>(static_cast<const char*>(in) + kTileWords * stride, stride);
      dot<Bytes, 2, 5, 6>();
      dot<Bytes, 3, 5, 7>();
    }

    void add_pairs(const MatmulTask& task, int first_pair, Planes weights, int pairs, bool fetches) const {
      const std::int64_t stride = std::int64_t{task.in_stride} * S::kActivationBytes;
      const char* in = static_cast<const char*>(task.in) + first * stride + first_pair * sizeof(Pair);
      for (int pair = 0; pair < pairs; pair += kTileWords, weights.first += kTilePairs) {
        if (fetches) weights.fetch_ahead(kTilePairs);
        add<false>(in + pair * sizeof(Pair), stride, weights);
      }
    }

    // Stores the accumulators to `sums`, and zeroes them.
    [[gnu::always_inline]] void take(Sums* sums) const {
      take_two<0>(sums);
      if (rows > kTileWords) take_two<2>(sums + kTileWords);
    }

    template <int C>
    [[gnu::always_inline]] static void take_two(Sums* sums) {
      Tiles::template store<C>(&sums[0][0], sizeof(Sums));
      Tiles::template store<C + 1>(&sums[0][1], sizeof(Sums));
      Tiles::template zero<C>();
      Tiles::template zero<C + 1>();
    }
  };

  static void for_each_band(const MatmulTask& task, auto work) {
    for (int row = 0; row < task.rows; row += kBandRows) {
      const int rows = S::min(kBandRows, task.rows - row);
      const int upper = S::min(rows, kTileWords);
      const int lower = rows - upper;
      Tiles::configure({upper, upper, lower, lower, upper, lower, kTileWords, kTileWords});
      work(Band{row, rows});
    }
  }

  [[gnu::always_inline]] static void scale(Planes grids, const ByteGroup* in, const Sums* products, int rows,
                                           Sums* sums) {
    const Words both[2] = {S::words(grids.first), S::words(grids.first + grids.apart)};
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v)
        sums[row][v] = ByteRows<Isa>::add_group(
            sums[row][v], __builtin_bit_cast(typename Isa::Ints, products[row][v]), both[v], in[row]);
    }
  }
};

}  // namespace forerun::cpu
