#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Iterates over the blocks of an FP8 panel, and holds the current one widened to a bf16 panel.
template <class Isa>
struct Fp8Block : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kVectors = Isa::kPanelVectors;
  static constexpr int kPlanePairs = 2 * kFp8Words * S::kLanes;

  alignas(64) Pair weights[kVectors][kPlanePairs];
  int first_pair = 0;
  int pairs = 0;

  Fp8Block(const MatmulTask& task, const Pair* panel)
      : next_(panel), plane_pairs_(task.plane_pairs), words_left_(task.pairs) {}

  bool widen_next() {
    if (words_left_ == 0) return false;
    const int words = S::min(kFp8Words, words_left_ - 1);
    for (int word = 0; word < words; word += 4) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Pair* from = next_ + v * plane_pairs_ + word * S::kLanes;
        S::fetch_ahead(from, 4 * sizeof(Words));
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const Words bytes = S::words(from + i * S::kLanes);
          store_upper_bytes(weights[v] + 2 * (word + i) * S::kLanes, bytes);
          store_upper_bytes(weights[v] + (2 * (word + i) + 1) * S::kLanes, bytes << 8);
        }
      }
    }
    first_pair += pairs;
    pairs = 2 * words;
    next_ += (words + 1) * S::kLanes;
    words_left_ -= words + 1;
    return true;
  }

  void add_scaled(const Floats (*parts)[kVectors], int rows, Floats (*sums)[kVectors]) const {
    for (int v = 0; v < kVectors; ++v) {
      const Floats scales = S::as_floats(S::words(next_ - S::kLanes + v * plane_pairs_));
      for (int row = 0; row < rows; ++row) sums[row][v] = Isa::fma(parts[row][v], scales, sums[row][v]);
    }
  }

 private:
  static void store_upper_bytes(Pair* to, Words bytes) {
    const auto shifted = __builtin_bit_cast(Words, __builtin_bit_cast(typename Isa::Shorts, bytes) >> 4);
    const Words widened = (shifted & 0x87f087f0U) | 0x38003800U;
    __builtin_memcpy(to, &widened, sizeof widened);
  }

  const Pair* next_;
  std::int64_t plane_pairs_;
  int words_left_;
};

}  // namespace forerun::cpu
