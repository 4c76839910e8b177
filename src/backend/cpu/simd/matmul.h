#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Every output is one running sum over its inputs in order. Tiles and chunks only decide when a sum is put
// down and taken up again, so a row has the same bits in any company.
template <class Isa>
class Matmul : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kVectors = Isa::kPanelVectors;

 public:
  static constexpr int kCols = kVectors * S::kLanes;

  static void run(const MatmulTask& task, int first, int last) {
    const int panels = task.epilogue == Epilogue::kGate ? 2 : 1;
    Floats sums[2][kBlockRows][kVectors];
    for (int unit = first; unit < last; ++unit) {
      for (int row = 0; row < task.rows; row += kBlockRows) {
        const int rows = S::min(kBlockRows, task.rows - row);
        for (int i = 0; i < panels; ++i) multiply_panel(task, unit * panels + i, row, rows, sums[i]);
        finish(task, unit, row, rows, sums[0], sums[1]);
      }
    }
  }

 private:
  static constexpr int kBlockRows = 64;
  // A chunk of a panel stays in the L1 cache while all row tiles pass over it.
  static constexpr int kChunkPairs = 12 * 1024 / (kCols * 4) / kPairUnit * kPairUnit;
  static constexpr int kLinesPerStep = (kPairUnit * kCols * 4 + 63) / 64;

  struct Pass {
    const char* in;
    std::int64_t in_stride;  // in bytes
    const Pair* weights;
    int pairs;
    bool fresh;  // the sums start from zero
    std::uintptr_t
        ahead;  // the tiles of a chunk take turns to fetch the next, so memory never waits for arithmetic
    int ahead_step;
    Floats (*sums)[kVectors];
  };

  template <int Rows>
  [[gnu::always_inline]] static void add_pair(Floats (&sums)[Rows][kVectors], const char* in,
                                              std::int64_t stride, const Pair* weights) {
    if constexpr (S::kHasDot) {
      Words w[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) w[v] = S::words(weights + v * S::kLanes);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Words x = Words{} + S::template load<Pair>(in + row * stride);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Isa::dot(w[v], x, sums[row][v]);
      }
    } else {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Floats w[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const Words pairs = S::words(weights + v * S::kLanes);
          w[v] = half == 0 ? S::lower(pairs) : S::upper(pairs);
        }
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          const Floats x = S::all(S::template load<float>(in + row * stride + 4 * half));
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) sums[row][v] = Isa::fma(w[v], x, sums[row][v]);
        }
        asm volatile("" ::: "memory");  // loading the pairs again is cheaper than the registers to keep them
      }
    }
  }

  template <int Rows>
  static void multiply_tile(const Pass& pass, int rows) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return multiply_tile<Rows - 1>(pass, rows);
    }
    Floats sums[Rows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = pass.fresh ? Floats{} : pass.sums[i / kVectors][i % kVectors];
    }
    const char* in = pass.in;
    const std::int64_t stride = pass.in_stride;
    const int step = pass.ahead_step;
    std::uintptr_t ahead = pass.ahead;
    const Pair* const end = pass.weights + pass.pairs * kCols;
    for (const Pair* weights = pass.weights; weights != end;) {
#pragma GCC unroll 8
      for (int line = 0; line < kLinesPerStep; ++line, ahead += step) {
        __builtin_prefetch(__builtin_bit_cast(const void*, ahead), 0, 2);
      }
#pragma GCC unroll 2
      for (int i = 0; i < kPairUnit; ++i, weights += kCols, in += 2 * S::kActivationBytes)
        add_pair(sums, in, stride, weights);
    }
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i)
      pass.sums[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  }

  static void multiply_panel(const MatmulTask& task, int panel, int first_row, int rows,
                             Floats (*sums)[kVectors]) {
    const int tiles = (rows + Isa::kTileRows - 1) / Isa::kTileRows;
    const std::int64_t stride = std::int64_t{task.in_stride} * S::kActivationBytes;
    for (int pair = 0; pair < task.pairs; pair += kChunkPairs) {
      Pass pass{.in_stride = stride,
                .weights = task.panels + (std::int64_t{panel} * task.pairs + pair) * kCols,
                .pairs = S::min(kChunkPairs, task.pairs - pair),
                .fresh = pair == 0,
                .ahead_step = (64 + tiles - 1) / tiles};
      pass.ahead = __builtin_bit_cast(std::uintptr_t, pass.weights) + kChunkPairs * kCols * sizeof(Pair);
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int end = rows * (tile + 1) / tiles;
        pass.in =
            static_cast<const char*>(task.in) + (first_row + row) * stride + pair * 2 * S::kActivationBytes;
        pass.sums = sums + row;
        multiply_tile<Isa::kTileRows>(pass, end - row);
        pass.ahead += pass.pairs / kPairUnit * kLinesPerStep * pass.ahead_step;
        row = end;
      }
    }
  }

  // Whole vectors are written: past the last column the weights are zero, and so is the result.
  static void finish(const MatmulTask& task, int unit, int first_row, int rows, Floats (*sums)[kVectors],
                     Floats (*gated)[kVectors]) {
    const bool gate = task.epilogue == Epilogue::kGate;
    const auto biased = [&](Floats sum, int panel, int v) {
      return task.bias == nullptr ? sum : sum + S::floats(task.bias + panel * kCols + v * S::kLanes);
    };
    for (int row = 0; row < rows; ++row) {
      for (int v = 0, col = unit * kCols; v < kVectors && col < task.cols; ++v, col += S::kLanes) {
        const std::int64_t index = std::int64_t{first_row + row} * task.out_stride + col;
        const Floats value = biased(sums[row][v], gate ? 2 * unit : unit, v);
        if (gate) {
          S::store_activations(task.out, index,
                               value / (1.0F + S::exp(-value)) * biased(gated[row][v], 2 * unit + 1, v));
        } else {
          float* out = static_cast<float*>(task.out) + index;
          S::store(out, task.epilogue == Epilogue::kAdd ? S::floats(out) + value : value);
        }
      }
    }
  }
};

}  // namespace forerun::cpu
