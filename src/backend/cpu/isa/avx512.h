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
};

}  // namespace forerun::cpu
