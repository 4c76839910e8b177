#pragma once

#include "backend/cpu/simd/pair_matmul.h"

namespace forerun::cpu {

// A LoRA's shrink (A x) and expand (B times that). As in a matmul, the tiling of rows changes no sum.
template <class Isa>
class Lora : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kVectors = Isa::kPanelVectors;
  static constexpr int kTileRows = S::kLanes == 16 ? 4 : 2;  // AVX-512 has the registers for more

 public:
  static void shrink(const ShrinkTask& task) {
    int row = 0;
    for (; row + kTileRows <= task.rows; row += kTileRows) shrink_tile<kTileRows>(task, row);
    for (; row < task.rows; ++row) shrink_tile<1>(task, row);
  }

  // A panel of B is too short for the hardware prefetcher, so it is fetched while the weight's panel is
  // multiplied. These are real loads, since the CPU drops prefetches while those for the weight fill its
  // queue.
  static void prefetch(const ExpandTask& task, int panel) {
    constexpr int kLinePairs = 64 / sizeof(Pair);
    const volatile Pair* first = task.planes + std::int64_t{panel} * task.pairs * S::kLanes;
    for (int v = 0; v < kVectors; ++v) {
      for (int pair = 0; pair < task.pairs * S::kLanes; pair += kLinePairs) [[maybe_unused]]
        const Pair loaded = first[v * task.plane_pairs + pair];
    }
  }

  // Turns one panel's sums, of `rows` rows from `first_row` on, into gains * (sums + B A x).
  static void expand(const ExpandTask& task, int panel, int first_row, int rows, Floats (*sums)[kVectors]) {
    const std::int64_t first = std::int64_t{first_row} * task.shrunk_stride + task.first_ranks[panel];
    MatmulTask product{};
    product.in = static_cast<const char*>(task.shrunk) + first * S::kActivationBytes;
    product.in_stride = task.shrunk_stride;
    product.rows = rows;
    product.plane_pairs = task.plane_pairs;
    product.pairs = task.pairs;
    PairMatmul<Isa>::add_bf16(product, task.planes + std::int64_t{panel} * task.pairs * S::kLanes, sums);
    for (int row = 0; row < rows && task.gains != nullptr; ++row) {
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] *= S::floats(task.gains + (panel * kVectors + v) * S::kLanes);
    }
  }

 private:
  template <int Rows>
  static void shrink_tile(const ShrinkTask& task, int first_row) {
    const char* in =
        static_cast<const char*>(task.in) + std::int64_t{first_row} * task.in_stride * S::kActivationBytes;
    Floats sums[Rows][kShrinkRanks] = {};
    for (int input = 0; input < task.inputs; input += S::kHasDot ? 2 * S::kLanes : S::kLanes) {
#pragma GCC unroll 4
      for (int k = 0; k < kShrinkRanks; ++k) {
        const std::uint16_t* a = task.a + std::int64_t{k} * task.inputs + input;
        __builtin_prefetch(a + kShrinkRanks * task.inputs, 0, 2);  // for the next task
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          const char* x = in + (row * task.in_stride + input) * S::kActivationBytes;
          if constexpr (S::kHasDot) {
            sums[row][k] = Isa::dot(S::template load<Words>(a), S::template load<Words>(x), sums[row][k]);
          } else {
            sums[row][k] = Isa::fma(S::lower(S::widen(a)), S::template load<Floats>(x), sums[row][k]);
          }
        }
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      Floats totals{};
#pragma GCC unroll 4
      for (int k = 0; k < kShrinkRanks; ++k) totals[k] = S::sum_of(sums[row][k]);
      Floats converted;
      S::store_activations(&converted, 0, totals);
      const std::int64_t at = std::int64_t{first_row + row} * task.out_stride * S::kActivationBytes;
      __builtin_memcpy(static_cast<char*>(task.out) + at, &converted, kShrinkRanks * S::kActivationBytes);
    }
  }
};

}  // namespace forerun::cpu
