#include "backend/cpu/isa/shapes.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

// For CPUs, mostly virtual ones, that offer nothing beyond their architecture's first vector instructions.
struct Portable : Vectors128 {
  static constexpr int kPanelVectors = 4;
  static constexpr int kTileRows = 2;
  static constexpr int kTileHeads = 1;
  [[maybe_unused]] static constexpr bool kLacksFma = true;

  static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
};

}  // namespace

constinit const Kernels kPortableKernels = kernels_for<Portable>("portable", 2);

}  // namespace forerun::cpu
