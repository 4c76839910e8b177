#include "backend/cpu/isa/avx512.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

struct Tag;
struct Avx512 : Avx512Base<Tag> {};

}  // namespace

constinit const Kernels kAvx512Kernels = kernels_for<Avx512>("avx512", 8);

}  // namespace forerun::cpu
