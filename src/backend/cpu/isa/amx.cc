#include "backend/cpu/isa/avx512.h"
#include "backend/cpu/simd/kernel_table.h"

namespace forerun::cpu {
namespace {

struct Tag;

// The intrinsics take no template arguments, and do not tell the compiler which memory they read.
struct AmxTiles {
  static void configure(const int (&lines)[8]) {
    struct alignas(64) {
      std::uint8_t palette[16] = {1};
      std::uint16_t line_bytes[16] = {};
      std::uint8_t lines[16] = {};
    } shapes;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      shapes.line_bytes[i] = lines[i] > 0 ? 64 : 0;
      shapes.lines[i] = lines[i];
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }

  template <int R>
  static void load(const void* from, std::int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(R) : "memory");
  }
  template <int R>
  static void store(void* to, std::int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "n"(R) : "memory");
  }
  template <int R>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" ::"n"(R));
  }
  template <int C, int A, int B>
  static void dot_pairs() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(C), "n"(A), "n"(B));
  }
  template <int C, int A, int B>
  static void dot_bytes() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(C), "n"(A), "n"(B));
  }
};

struct Amx : WithBf16<Tag> {
  static constexpr int kPanelVectors = 2;
  using Tiles = AmxTiles;
};

}  // namespace

// AMX multiplies far faster than the L2 cache can feed it, so prefill stays well below its peak.
constinit const Kernels kAmxKernels = kernels_for<Amx>("amx", 16);

}  // namespace forerun::cpu
