#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Prefetches quantised weights evenly over the work on one group of them. A burst at the group's start would
// stall the core until most of it had arrived.
template <class Isa, int Planes>
class Prefetcher {
 public:
  // The calls of advance() for one group add up to `work`.
  Prefetcher(std::int64_t plane_pairs, int group_words, int work)
      : bytes_per_work_((group_words * sizeof(typename Isa::Words) + work - 1) / work),
        plane_bytes_(plane_pairs * sizeof(Pair)) {}

  // `words` is the group in the first plane. The prefetches may pass the array's end.
  void start(const Pair* words) { next_ = due_ = __builtin_bit_cast(std::uintptr_t, words) + kAhead; }

  [[gnu::always_inline]] void advance(int work) {
    for (due_ += work * bytes_per_work_; next_ < due_; next_ += 64) {
#pragma GCC unroll 4
      for (int plane = 0; plane < Planes; ++plane)
        __builtin_prefetch(__builtin_bit_cast(const void*, next_ + plane * plane_bytes_), 0, kLocality);
    }
  }

 private:
  static constexpr std::size_t kAhead = 2048;
  // With avx512-bf16, prefetch into the L1 cache, which is a tenth faster on Zen 5. Otherwise prefetch into
  // the L2 cache.
  static constexpr int kLocality = Simd<Isa>::kHasFastDot ? 3 : 2;

  std::size_t bytes_per_work_;
  std::size_t plane_bytes_;
  std::uintptr_t next_ = 0;
  std::uintptr_t due_ = 0;
};

}  // namespace forerun::cpu
