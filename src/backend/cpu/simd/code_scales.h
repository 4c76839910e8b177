#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// The steps and lows of one block of a kCodes panel, unpacked to floats. CodeWords has the layout.
template <class Isa, int Span, bool HasLows>
struct CodeScales {
  using S = Simd<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  static constexpr int kGroupSpans = kGroupSize / Span;
  static constexpr int kKinds = HasLows ? 2 : 1;

  // One span's steps, and then its lows, for each of the panel's vectors.
  using OfSpan = Floats[kKinds][Isa::kPanelVectors];
  OfSpan spans[kMaxBlockGroups * kGroupSpans];

  [[gnu::always_inline]] void unpack(int factor_bits, const Pair* words, int v) {
    if (factor_bits != 0)
      return factor_bits == 6   ? unpack_factors<6>(words, v)
             : factor_bits == 8 ? unpack_factors<8>(words, v)
                                : unpack_factors<4>(words, v);
#pragma GCC unroll 8
    for (int i = 0; i < kGroupSpans * kKinds; ++i) {
      const Words halves = S::words(words + i / 2 * S::kLanes);
      spans[i / kKinds][i % kKinds][v] = i % 2 == 0 ? S::lower(halves) : S::upper(halves);
    }
  }

  // For the layout of GridWords.
  [[gnu::noinline]] void unpack_odd_factors(const Pair* words, int v) {
    const Floats unit = S::as_floats(S::words(words));
#pragma GCC unroll 16
    for (int i = 0; i < kMaxBlockGroups * kGroupSpans; ++i) {
      const auto nibble = __builtin_bit_cast(Ints, S::words(words + (1 + i / 8) * S::kLanes) >> i % 8 * 4);
      const Floats factor = __builtin_convertvector(nibble & (HasLows ? 7 : 15), Floats);
      const Floats step = spans[i][0][v] = Isa::fma(factor, unit + unit, unit);
      if constexpr (HasLows)
        spans[i][1][v] =
            step * Isa::fma(__builtin_convertvector(nibble & 8, Floats), S::all(-1.0F / 32), S::all(-0.875F));
    }
  }

 private:
  // Converts the finite fp16 in the upper half of each word. It avoids fp32 subnormals, which are slow on
  // some CPUs, even for a subnormal fp16.
  [[gnu::always_inline]] static Floats from_half(Words half) {
    const Words size = (half & 0x7fff0000U) >> 3;
    const Floats normal = S::as_floats(size + (112U << 23));
    const Floats value = normal < 0x1p-14F ? normal + normal - 0x1p-14F : normal;
    return S::as_floats(__builtin_bit_cast(Words, value) | (half & 0x80000000U));
  }

  template <int Bits>
  [[gnu::noinline]] void unpack_factors(const Pair* words, int v) {
    const Floats units[] = {from_half(S::words(words) << 16), -from_half(S::words(words))};
#pragma GCC unroll 32
    for (int i = 0; i < kMaxBlockGroups * kGroupSpans * kKinds; ++i) {
      const int at = 16 * kKinds + i * Bits;
      // The bits above the factor in its word. It is negative if the factor goes on in the next word.
      const int above = 32 - Bits - at % 32;
      const Words word = S::words(words + at / 32 * S::kLanes);
      const Words top = above >= 0
                            ? word << above
                            : word >> -above | S::words(words + (at / 32 + 1) * S::kLanes) << (32 + above);
      const Ints factor = HasLows ? __builtin_bit_cast(Ints, top >> (32 - Bits))
                                  : __builtin_bit_cast(Ints, top) >> (32 - Bits);
      spans[i / kKinds][i % kKinds][v] = __builtin_convertvector(factor, Floats) * units[i % kKinds];
    }
  }
};

}  // namespace forerun::cpu
