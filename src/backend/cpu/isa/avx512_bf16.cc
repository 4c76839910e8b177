#include "backend/cpu/isa/avx512.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

struct Tag;
struct Avx512Bf16 : WithBf16<Tag> {};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels = kernels_for<Avx512Bf16>("avx512-bf16", 8);

}  // namespace forerun::cpu
