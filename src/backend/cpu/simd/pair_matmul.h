#pragma once

#include "backend/cpu/simd/fp8_block.h"
#include "backend/cpu/simd/twelve_bit_tile.h"

namespace forerun::cpu {

// The matmul for bf16 weights, and for FP8 ones, which are widened to bf16. Every output is one running sum
// over its inputs in order. Tiles and chunks only decide when a sum is stored and reloaded, so a row's bits
// do not depend on the batch.
template <class Isa>
class PairMatmul : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kVectors = Isa::kPanelVectors;
  static constexpr int kCols = kVectors * S::kLanes;

 public:
  static void add_bf16(const MatmulTask& task, const Pair* panel, Floats (*sums)[kVectors]) {
    for (int pair = 0; pair < task.pairs; pair += kChunkPairs) {
      const Pair* weights = panel + pair * S::kLanes;
      add_chunk(task, pair,
                {.weights = weights,
                 .plane_pairs = task.plane_pairs,
                 .pairs = S::min(kChunkPairs, task.pairs - pair),
                 .ahead = __builtin_bit_cast(std::uintptr_t, weights) + kChunkPairs * sizeof(Words),
                 .ahead_plane_pairs = task.plane_pairs,
                 .ahead_step = kStepBytes / kStepLines,
                 .sums = sums});
    }
  }

  // A chunk's first tile widens it to bf16 for the others.
  static void add_twelve_bits(const MatmulTask& task, const Pair* panel, int index,
                              Floats (*sums)[kVectors]) {
    alignas(64) Pair widened[kVectors][kChunkPairs * S::kLanes];
    using Tile = TwelveBitTile<Isa, kChunkPairs>;
    static_assert(kChunkPairs % kRunPairs == 0);
    typename Tile::Chunk chunk{.panel = panel,
                               .plane_pairs = task.plane_pairs,
                               .exception = task.exceptions + task.first_exceptions[index],
                               .exceptions_end = task.exceptions + task.first_exceptions[index + 1],
                               .widened = task.rows > Isa::kTileRows ? widened[0] : nullptr};
    const int pairs = (task.pairs - 1) / kRunWords * kRunPairs;
    for (; chunk.first_pair < pairs; chunk.first_pair += kChunkPairs) {
      chunk.pairs = S::min(kChunkPairs, pairs - chunk.first_pair);
      const int next_word = 1 + (chunk.first_pair + kChunkPairs) / kRunPairs * kRunWords;
      add_chunk(task, chunk.first_pair,
                {.weights = widened[0],
                 .plane_pairs = kChunkPairs * S::kLanes,
                 .pairs = chunk.pairs,
                 .ahead = __builtin_bit_cast(std::uintptr_t, panel) + next_word * sizeof(Words),
                 .ahead_plane_pairs = task.plane_pairs,
                 .ahead_step = kStepBytes / kStepLines * kRunWords / kRunPairs,
                 .sums = sums},
                [&](const Pass& pass, int rows) { Tile::multiply(chunk, pass, rows); });
    }
  }

  static void add_fp8(const MatmulTask& task, const Pair* panel, Floats (*sums)[kVectors]) {
    Floats parts[kBlockRows][kVectors];
    for (Fp8Block<Isa> block(task, panel); block.widen_next();) {
      __builtin_memset(parts, 0, task.rows * sizeof *parts);
      add_chunk(task, block.first_pair,
                {.weights = block.weights[0],
                 .plane_pairs = block.kPlanePairs,
                 .pairs = block.pairs,
                 .ahead = __builtin_bit_cast(std::uintptr_t, &block.weights),
                 .sums = parts});
      block.add_scaled(parts, task.rows, sums);
    }
  }

 private:
  // A chunk of a panel stays in the L1 cache while all row tiles pass over it.
  static constexpr int kChunkPairs = 24 * 1024 / (kCols * 4) / kPairUnit * kPairUnit;
  static constexpr int kStepBytes = kPairUnit * sizeof(Words);  // of one plane
  static constexpr int kStepLines = (kStepBytes + 63) / 64;

  struct Pass {
    const char* in;
    std::int64_t in_stride;  // in bytes
    const Pair* weights;
    std::int64_t plane_pairs;
    int pairs;
    // The tiles of a chunk each prefetch a part of the next chunk, so that memory never waits for arithmetic.
    std::uintptr_t ahead;
    std::int64_t ahead_plane_pairs;
    int ahead_step;  // in bytes; add_chunk() divides it among the tiles
    Floats (*sums)[kVectors];
  };

  [[gnu::always_inline]] static void add_row(Floats (&sums)[kVectors], const Floats (&weights)[kVectors],
                                             const float& x) {
    if constexpr (requires { Isa::add_row(sums, weights, x); }) {
      Isa::add_row(sums, weights, x);
    } else {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[v] = Isa::fma(weights[v], S::all(x), sums[v]);
    }
  }

  template <int Rows>
  [[gnu::always_inline]] static void add_pair(Floats (&sums)[Rows][kVectors], const Pass& pass, int pair) {
    const char* in = pass.in + pair * 2 * S::kActivationBytes;
    const auto weights = [&](int v) {
      return S::words(pass.weights + v * pass.plane_pairs + pair * S::kLanes);
    };
    if constexpr (S::kHasDot) {
      Words w[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) w[v] = weights(v);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Words x = Words{} + S::template load<Pair>(in + row * pass.in_stride);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Isa::dot(w[v], x, sums[row][v]);
      }
    } else {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Floats w[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) w[v] = half == 0 ? S::lower(weights(v)) : S::upper(weights(v));
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row)
          add_row(sums[row], w, reinterpret_cast<const float*>(in + row * pass.in_stride)[half]);
        asm volatile("" ::: "memory");  // loading the pairs again is cheaper than the registers to keep them
      }
    }
  }

  template <int Rows>
  [[gnu::noinline]] static void multiply_tile(const Pass& given, int rows) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return multiply_tile<Rows - 1>(given, rows);
    }
    Pass pass = given;
    Floats sums[Rows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = pass.sums[i / kVectors][i % kVectors];
    const Pair* const end = pass.weights + pass.pairs * S::kLanes;
    do {
#pragma GCC unroll 2
      for (int line = 0; line < kStepLines; ++line, pass.ahead += pass.ahead_step) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          __builtin_prefetch(
              __builtin_bit_cast(const void*, pass.ahead + v * pass.ahead_plane_pairs * sizeof(Pair)), 0, 2);
        }
      }
      static_assert(kPairUnit == 2);
      add_pair(sums, pass, 0);
      add_pair(sums, pass, 1);
      pass.weights += kPairUnit * S::kLanes;
      pass.in += kPairUnit * 2 * S::kActivationBytes;
    } while (pass.weights != end);
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i)
      pass.sums[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  }

  template <class First = void (*)(const Pass&, int)>
  static void add_chunk(const MatmulTask& task, int first_pair, Pass pass,
                        First first_tile = multiply_tile<Isa::kTileRows>) {
    const int tiles = (task.rows + Isa::kTileRows - 1) / Isa::kTileRows;
    pass.in_stride = std::int64_t{task.in_stride} * S::kActivationBytes;
    pass.in = static_cast<const char*>(task.in) + first_pair * 2 * S::kActivationBytes;
    pass.ahead_step = (pass.ahead_step + tiles - 1) / tiles;
    for (int tile = 0; tile < tiles; ++tile) {
      const int rows = task.rows * (tile + 1) / tiles - task.rows * tile / tiles;
      tile == 0 ? first_tile(pass, rows) : multiply_tile<Isa::kTileRows>(pass, rows);
      pass.in += rows * pass.in_stride;
      pass.sums += rows;
      pass.ahead += pass.pairs / kPairUnit * kStepLines * pass.ahead_step;
    }
  }
};

}  // namespace forerun::cpu
