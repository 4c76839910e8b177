#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Roofline kernels: loops that only read and only multiply.
template <class Isa>
struct Ceiling : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;

  // Reads `streams` equal parts side by side. CPUs differ in which way is fastest.
  static std::uint32_t read(const void* data, std::size_t bytes, int streams, bool prefetch) {
    constexpr std::size_t kAhead = 4096;
    const std::size_t part = bytes / streams;
    Words sum{};
    for (std::size_t offset = 0; offset < part; offset += 64) {
      for (int stream = 0; stream < streams; ++stream) {
        const char* line = static_cast<const char*>(data) + stream * part + offset;
        if (prefetch && offset + kAhead < part) __builtin_prefetch(line + kAhead, 0, 2);
#pragma GCC unroll 4
        for (std::size_t i = 0; i < 64; i += sizeof(Words)) sum ^= S::template load<Words>(line + i);
      }
    }
    std::uint32_t checksum = 0;
    for (int lane = 0; lane < S::kLanes; ++lane) checksum ^= sum[lane];
    return checksum;
  }

  static double multiply(int steps)
    requires S::kHasTiles
  {
    using Tiles = typename Isa::Tiles;
    Words operand[16];
    for (int i = 0; i < 16 * S::kLanes; ++i)
      operand[i / S::kLanes][i % S::kLanes] = 0x3c003c00U | (i * 0x9e3779b9U & 0x81ff81ffU);
    Tiles::configure({16, 16, 16, 16, 16, 16, 16, 16});
    Tiles::template load<4>(operand, sizeof(Words));
    Tiles::template load<6>(operand, sizeof(Words));
    const int rounds = steps / 4;
    for (int round = 0; round < rounds; ++round) {
      Tiles::template dot_pairs<0, 4, 6>();
      Tiles::template dot_pairs<1, 4, 6>();
      Tiles::template dot_pairs<2, 4, 6>();
      Tiles::template dot_pairs<3, 4, 6>();
    }
    return 2.0 * 16 * 16 * 32 * 4 * rounds;
  }

  static double multiply(int steps)
    requires(!S::kHasTiles)
  {
    constexpr int kChains = Isa::kTileRows * Isa::kPanelVectors;
    volatile float unknown = 0.999F;
    const Floats factor = S::all(unknown);
    Floats sums[kChains];
#pragma GCC unroll 32
    for (Floats& sum : sums) sum = S::all(unknown);
    for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 32
      for (Floats& sum : sums) {
        if constexpr (S::kHasDot) {
          sum = Isa::dot(__builtin_bit_cast(Words, factor), __builtin_bit_cast(Words, factor), sum);
        } else {
          sum = Isa::fma(factor, factor, sum);
        }
      }
    }
#pragma GCC unroll 32
    for (const Floats& sum : sums) unknown = S::sum_of(sum);
    return (S::kHasDot ? 4.0 : 2.0) * S::kLanes * kChains * steps;
  }
};

}  // namespace forerun::cpu
