#include <arm_neon.h>

#include "backend/cpu/isa/shapes.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

// 32 registers: 24 sums, 6 weights and an input. Wide panels give a single row enough independent sums.
struct Neon : Vectors128 {
  static constexpr int kPanelVectors = 6;
  static constexpr int kTileRows = 4;
  static constexpr int kTileHeads = 3;

  static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static Words look_up(const std::uint8_t* table, Words places) {
    return __builtin_bit_cast(Words, vqtbl1q_u8(vld1q_u8(table), __builtin_bit_cast(uint8x16_t, places)));
  }
};

}  // namespace

constinit const Kernels kNeonKernels = kernels_for<Neon>("neon", 4);

}  // namespace forerun::cpu
