#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Loops that only read and only multiply.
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

  static double multiply(int steps) {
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
