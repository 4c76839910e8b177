#include <immintrin.h>

#include "backend/cpu/isa/shapes.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

struct Avx2 : Shape256 {
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  // A full tile has no register to spare, so the mask must stay in memory.
  static Floats upper(Words pairs) {
    static constexpr Words kMask = Words{} + 0xffff0000U;
    Floats result;
    asm("vpand %2, %1, %0" : "=x"(result) : "x"(pairs), "m"(kMask));
    return result;
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = kernels_for<Avx2>("avx2", 8);

}  // namespace forerun::cpu
