#include "support/emulated_kernels.h"

#include "backend/cpu/isa/shapes.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

struct Emulated : Shape512 {
  [[gnu::noinline]] static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
};

struct EmulatedBf16 : Emulated {
  [[gnu::noinline]] static Floats dot(Words a, Words b, Floats c) {
    using S = Simd<Emulated>;
    return fma(S::lower(a), S::lower(b), fma(S::upper(a), S::upper(b), c));
  }
};

}  // namespace

constinit const Kernels kEmulatedAvx512Kernels = kernels_for<Emulated>("emulated-avx512", 8);
constinit const Kernels kEmulatedAvx512Bf16Kernels = kernels_for<EmulatedBf16>("emulated-avx512-bf16", 8);

}  // namespace forerun::cpu
