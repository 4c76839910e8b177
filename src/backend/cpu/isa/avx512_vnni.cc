#include "backend/cpu/isa/avx512.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

struct Tag;
struct Avx512Vnni : WithVnni<Tag> {};

}  // namespace

constinit const Kernels kAvx512VnniKernels = kernels_for<Avx512Vnni>("avx512-vnni", 8);

}  // namespace forerun::cpu
