#pragma once

#include <immintrin.h>

#include "backend/cpu/isa/shapes.h"

namespace forerun::cpu {

// `Tag` is a type that only one file has, so that each file gets its own copy.
template <class Tag>
struct Avx512Base : Shape512 {
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Shorts byte_products(Words a, Words b) {
    return __builtin_bit_cast(
        Shorts, _mm512_maddubs_epi16(__builtin_bit_cast(__m512i, a), __builtin_bit_cast(__m512i, b)));
  }
  static Ints add_neighbours(Shorts a) {
    return __builtin_bit_cast(Ints, _mm512_madd_epi16(__builtin_bit_cast(__m512i, a), _mm512_set1_epi16(1)));
  }
  static Words look_up(const void* table, Words places) {
    const __m512i all =
        _mm512_maskz_broadcast_i32x4(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(table)));
    return __builtin_bit_cast(Words, _mm512_shuffle_epi8(all, __builtin_bit_cast(__m512i, places)));
  }
  static void settle(auto& sums) { asm("" : "+v"(sums)); }
  static Words widen(const void* halves) {
    return __builtin_bit_cast(
        Words, _mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(halves))));
  }
};

// Inline assembly, because with intrinsics GCC copies the sums back and forth. `volatile` keeps it from
// reordering a tile's products, which makes it load their operands again.
template <class Tag>
struct WithVnni : Avx512Base<Tag> {
  static Shape512::Ints byte_dot(Shape512::Words a, Shape512::Words b, Shape512::Ints c) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
};

template <class Tag>
struct WithBf16 : WithVnni<Tag> {
  static Shape512::Floats dot(Shape512::Words a, Shape512::Words b, Shape512::Floats c) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
  static Shape512::Halves narrow(Shape512::Floats value) {
    return __builtin_bit_cast(Shape512::Halves, _mm512_cvtneps_pbh(value));
  }
};

}  // namespace forerun::cpu
