#pragma once

#include "backend/cpu/simd/quantized_matmul.h"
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

  static void run(const MatmulTask& task, int unit) {
    const int panels = task.epilogue == Epilogue::kGate ? 2 : 1;
    Floats sums[2][kBlockRows][kVectors];
    for (int row = 0; row < task.rows; row += kBlockRows) {
      const int rows = S::min(kBlockRows, task.rows - row);
      for (int i = 0; i < panels; ++i) multiply_panel(task, unit * panels + i, row, rows, sums[i]);
      finish(task, unit, row, rows, sums[0], sums[1]);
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
    // The tiles of a chunk take turns to fetch the next, so that memory never waits for arithmetic.
    std::uintptr_t ahead;
    int ahead_step;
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
              __builtin_bit_cast(const void*, pass.ahead + v * pass.plane_pairs * sizeof(Pair)), 0, 2);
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

  static void multiply_panel(const MatmulTask& task, int panel, int first_row, int rows,
                             Floats (*sums)[kVectors]) {
    __builtin_memset(sums, 0, rows * sizeof *sums);
    if (task.bits < 16) return QuantizedMatmul<Isa>::multiply_panel(task, panel, sums);
    const int tiles = (rows + Isa::kTileRows - 1) / Isa::kTileRows;
    const std::int64_t stride = std::int64_t{task.in_stride} * S::kActivationBytes;
    const int ahead_step = (kStepBytes / kStepLines + tiles - 1) / tiles;
    for (int pair = 0; pair < task.pairs; pair += kChunkPairs) {
      Pass pass{.in_stride = stride,
                .weights = task.planes + (std::int64_t{panel} * task.pairs + pair) * S::kLanes,
                .plane_pairs = task.plane_pairs,
                .pairs = S::min(kChunkPairs, task.pairs - pair),
                .ahead_step = ahead_step};
      pass.ahead = __builtin_bit_cast(std::uintptr_t, pass.weights) + kChunkPairs * sizeof(Words);
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int end = rows * (tile + 1) / tiles;
        pass.in =
            static_cast<const char*>(task.in) + (first_row + row) * stride + pair * 2 * S::kActivationBytes;
        pass.sums = sums + row;
        multiply_tile<Isa::kTileRows>(pass, end - row);
        pass.ahead += pass.pairs / kPairUnit * kStepLines * ahead_step;
        row = end;
      }
    }
  }

  // Whole vectors are written. Past the last column they hold zeros, even for a row that is not finite,
  // since the padding outlives the row.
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
        const auto result =
            gate ? value / (1.0F + S::exp(-value)) * biased(gated[row][v], 2 * unit + 1, v) : value;
        const Floats masked = S::first_lanes(result, task.cols - col);
        if (gate) {
          S::store_activations(task.out, index, masked);
        } else {
          float* out = static_cast<float*>(task.out) + index;
          S::store(out, task.epilogue == Epilogue::kAdd ? S::floats(out) + masked : masked);
        }
      }
    }
  }
};

}  // namespace forerun::cpu
