#include <immintrin.h>

#include "backend/cpu/isa/shapes.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

struct Avx512 : Shape512 {
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
};

}  // namespace

constinit const Kernels kAvx512Kernels = kernels_for<Avx512>("avx512", 8);

}  // namespace forerun::cpu
