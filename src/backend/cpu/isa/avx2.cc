#include <immintrin.h>

#include "backend/cpu/isa/shapes.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

// A full tile has no register to spare. With intrinsics, GCC keeps the mask in a register and spills sums,
// hence the inline assembly.
struct Avx2 : Shape256 {
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Shorts byte_products(Words a, Words b) {
    return __builtin_bit_cast(
        Shorts, _mm256_maddubs_epi16(__builtin_bit_cast(__m256i, a), __builtin_bit_cast(__m256i, b)));
  }
  static Ints add_neighbours(Shorts a) {
    return __builtin_bit_cast(Ints, _mm256_madd_epi16(__builtin_bit_cast(__m256i, a), _mm256_set1_epi16(1)));
  }

  static Words look_up(const void* table, Words places) {
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(table)));
    return __builtin_bit_cast(Words, _mm256_shuffle_epi8(both, __builtin_bit_cast(__m256i, places)));
  }

  // Broadcasts need only the load units, and blends run on more units than the inserts that compilers choose.
  [[gnu::always_inline]] static Words from_lanes(const Pair& a, const Pair& b, const Pair& c, const Pair& d,
                                                 const Pair& e, const Pair& f, const Pair& g, const Pair& h) {
    return blend<0xf0>(blend<0x0c>(blend<0x02>(all(a), all(b)), blend<0x08>(all(c), all(d))),
                       blend<0xc0>(blend<0x20>(all(e), all(f)), blend<0x80>(all(g), all(h))));
  }
  [[gnu::always_inline]] static Words all(const Pair& word) {
    Words result;
    asm("vpbroadcastd %1, %0" : "=x"(result) : "m"(word));
    return result;
  }
  template <int Mask>
  [[gnu::always_inline]] static Words blend(Words a, Words b) {
    return __builtin_bit_cast(
        Words, _mm256_blend_epi32(__builtin_bit_cast(__m256i, a), __builtin_bit_cast(__m256i, b), Mask));
  }

  static void settle(auto& sums) { asm("" : "+x"(sums)); }
  static Words widen(const void* halves) {
    return __builtin_bit_cast(Words,
                              _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(halves))));
  }

  static Floats upper(Words pairs) {
    static constexpr Words kMask = Words{} + 0xffff0000U;
    Floats result;
    asm("vpand %2, %1, %0" : "=x"(result) : "x"(pairs), "m"(kMask));
    return result;
  }

  static void add_row(Floats (&sums)[3], const Floats (&weights)[3], const float& x) {
    Floats spread;
    asm("vbroadcastss %7, %3; vfmadd231ps %3, %4, %0; vfmadd231ps %3, %5, %1; vfmadd231ps %3, %6, %2"
        : "+x"(sums[0]), "+x"(sums[1]), "+x"(sums[2]), "=&x"(spread)
        : "x"(weights[0]), "x"(weights[1]), "x"(weights[2]), "m"(x));
  }
};

}  // namespace

// The arithmetic of 4 rows takes about as long as reading the weights; 8 rows are compute-bound.
constinit const Kernels kAvx2Kernels = kernels_for<Avx2>("avx2", 4);

}  // namespace forerun::cpu
