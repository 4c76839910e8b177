#include "backend/cpu/isa/avx512.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

struct Tag;
struct Avx512Bf16 : Avx512Base<Tag> {
  static Floats dot(Words a, Words b, Floats c) {
    return _mm512_dpbf16_ps(c, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }
};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels = kernels_for<Avx512Bf16>("avx512-bf16", 8);

}  // namespace forerun::cpu
