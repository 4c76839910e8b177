#pragma once

#include <cstdint>
#include <utility>

#include "backend/cpu/kernels.h"

// The kernels are templates over an instruction set `Isa`: a struct in an unnamed namespace, so that every
// instance stays in the file that was compiled for it. It has
//   Floats, Words, Halves   vectors of kLanes floats, 32-bit and 16-bit integers
//   Ints, Shorts            a register of signed 32-bit and 16-bit integers
//   kPanelVectors, kTileRows, kTileHeads   tile shapes that fill its registers
//   fma(a, b, c)            a * b + c
// and may have
//   kLacksFma               if fma() rounds twice
//   upper(words)            a faster way to get the upper bf16 of each word
//   add_row(sums, w, x)     a faster sums[v] += w[v] * x for a panel's vectors
//   dot(a, b, c)            c plus the dot products of bf16 pairs; matmuls then take bf16 activations
//   byte_products(a, b)     unsigned bytes times signed bytes, neighbours added
//   add_neighbours(shorts)  adds neighbouring 16-bit integers into 32-bit ones
//   settle(sums)            keeps the compiler from regrouping a sum, which would spill its terms
//   byte_dot(a, b, c)       c plus the dot products of four unsigned and four signed bytes
//   widen(halves)           a faster way to load 16-bit integers as words
//   narrow(floats)          a faster way to round to bf16
//   look_up(table, bytes)   replaces each byte by that entry of 16
//   from_lanes(words...)    a faster way to load a vector from a word for each lane
//   Tiles                   a matrix unit: see tile_matmul.h
namespace forerun::cpu {

template <class Isa>
struct Simd {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr bool kHasDot = requires(Words w, Floats f) { Isa::dot(w, w, f); };
  static constexpr bool kHasByteDot = requires(Words w, typename Isa::Ints i) { Isa::byte_dot(w, w, i); };
  static constexpr bool kHasTiles = requires { typename Isa::Tiles; };
  // AMX implies an Intel CPU, whose bf16 dot product is slower than its fp32 FMAs.
  static constexpr bool kHasFastDot = kHasDot && !kHasTiles;
  static constexpr bool kAttendsInBf16 = kHasFastDot;
  // Widening 12-bit weights needs spare execution units, which only CPUs with a fast bf16 dot product are
  // known to have.
  static constexpr bool kHasTwelveBits = kHasFastDot;
  static constexpr int kActivationBytes = kHasDot ? 2 : 4;
  static constexpr float kInfinity = __builtin_inff();

  static int min(int a, int b) { return a < b ? a : b; }
  static int max(int a, int b) { return a < b ? b : a; }

  template <class Vector>
  static Vector load(const void* from) {
    Vector value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
  }
  static Floats floats(const float* from) { return load<Floats>(from); }
  static Words words(const Pair* from) { return load<Words>(from); }
  static void store(float* to, Floats value) { __builtin_memcpy(to, &value, sizeof value); }
  // A broadcast, since x - 0 is x for every x.
  static Floats all(float value) { return value - Floats{}; }

  // Calls visit(index, count) for each vector of `size` elements. count() is a constant for all but the last.
  [[gnu::always_inline]] static void for_each_vector(int size, auto visit) {
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) visit(i, [] { return kLanes; });
    if (i < size) visit(i, [&] { return size - i; });
  }

  // Reads count() floats. The other lanes are zero.
  [[gnu::always_inline]] static Floats some_floats(const float* from, auto count) {
    Floats some{};
    __builtin_memcpy(&some, from, count() * sizeof(float));
    return some;
  }

  // Prefetches `bytes` bytes, starting `ahead` bytes after `words`. The range may pass the array's end.
  [[gnu::always_inline]] static void fetch_ahead(const Pair* words, std::size_t bytes,
                                                 std::size_t ahead = 2048) {
#pragma GCC unroll 32
    for (std::size_t line = 0; line < bytes; line += 64)
      __builtin_prefetch(
          __builtin_bit_cast(const void*, __builtin_bit_cast(std::uintptr_t, words) + ahead + line), 0, 2);
  }

  static Floats as_floats(Words value) { return __builtin_bit_cast(Floats, value); }
  static Floats lower(Words pairs) { return as_floats(pairs << 16); }
  static Floats upper(Words pairs) {
    if constexpr (requires { Isa::upper(pairs); }) {
      return Isa::upper(pairs);
    } else {
      return as_floats(pairs & 0xffff0000U);
    }
  }

  // Loads pairs of signed bytes, and converts the lower (0) or upper (1) of each to float.
  template <int Which>
  static Floats byte_of_pairs(const void* from) {
    using Ints = typename Isa::Ints;
    const Words pairs = widen(from);
    return __builtin_convertvector(__builtin_bit_cast(Ints, pairs << (24 - 8 * Which)) >> 24, Floats);
  }

  static Words widen(const void* halves) {
    if constexpr (requires { Isa::widen(halves); }) {
      return Isa::widen(halves);
    } else {
      return __builtin_convertvector(load<typename Isa::Halves>(halves), Words);
    }
  }

  static typename Isa::Halves narrow(Floats value) {
    if constexpr (requires { Isa::narrow(value); }) {
      return Isa::narrow(value);
    } else {
      const auto bits = __builtin_bit_cast(Words, value);
      return __builtin_convertvector((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16, typename Isa::Halves);
    }
  }

  static Words look_up(const std::uint8_t* table, Words places) {
    if constexpr (requires { Isa::look_up(table, places); }) {
      return Isa::look_up(table, places);
    } else {
      std::uint8_t bytes[sizeof(Words)];
      __builtin_memcpy(bytes, &places, sizeof bytes);
      for (std::uint8_t& byte : bytes) byte = table[byte];
      return load<Words>(bytes);
    }
  }

  // Reads elements `index` and on of an array of activations.
  static Floats activations(const void* array, int index) {
    if constexpr (kHasDot) {
      return lower(widen(static_cast<const std::uint16_t*>(array) + index));
    } else {
      return floats(static_cast<const float*>(array) + index);
    }
  }

  // Writes elements `index` and on of an array of activations.
  static void store_activations(void* array, std::int64_t index, Floats value) {
    if constexpr (kHasDot) {
      const auto rounded = narrow(value);
      __builtin_memcpy(static_cast<std::uint16_t*>(array) + index, &rounded, sizeof rounded);
    } else {
      store(static_cast<float*>(array) + index, value);
    }
  }

  // Zeroes the lanes from `count` on.
  static Floats first_lanes(Floats value, int count) {
    if (count >= kLanes) return value;
    Floats kept{};
    for (int lane = 0; lane < count; ++lane) kept[lane] = value[lane];
    return kept;
  }

  static Floats max(Floats a, Floats b) { return a < b ? b : a; }

  // Exchanges each lane i with lane i ^ Distance.
  template <int Distance>
  static Floats swap_lanes(Floats value) {
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return __builtin_shufflevector(value, value, (Lane ^ Distance)...);
    }(std::make_integer_sequence<int, kLanes>());
  }

  template <int Distance = kLanes / 2>
  static float sum_of(Floats value) {
    if constexpr (Distance == 0) {
      return value[0];
    } else {
      return sum_of<Distance / 2>(value + swap_lanes<Distance>(value));
    }
  }

  template <int Distance = kLanes / 2>
  static float max_of(Floats value) {
    if constexpr (Distance == 0) {
      return value[0];
    } else {
      return max_of<Distance / 2>(max(value, swap_lanes<Distance>(value)));
    }
  }

  // Within 3 units in the last place. Exactly 0 below -87, and no more than exp(88).
  static Floats exp(Floats x) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
    const Floats capped = x > 88.0F ? all(88.0F) : x;
    const Floats shifted = Isa::fma(capped, all(1.44269504F), all(kRounder));
    const Floats twos = shifted - kRounder;
    // ln 2 in two parts, the first so short that its product is exact.
    const Floats rest = Isa::fma(twos, all(2.12194440e-4F), Isa::fma(twos, all(-0.693359375F), capped));
    Floats series = all(1.0F / 720);
    series = Isa::fma(series, rest, all(1.0F / 120));
    series = Isa::fma(series, rest, all(1.0F / 24));
    series = Isa::fma(series, rest, all(1.0F / 6));
    series = Isa::fma(series, rest, all(0.5F));
    series = Isa::fma(series, rest, all(1.0F));
    series = Isa::fma(series, rest, all(1.0F));
    const Floats power = as_floats((__builtin_bit_cast(Words, shifted) + 127U) << 23);
    return x < -87.0F ? Floats{} : series * power;
  }
};

}  // namespace forerun::cpu
