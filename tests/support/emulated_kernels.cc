#include "support/emulated_kernels.h"

#include <cstring>

#include "backend/cpu/isa/shapes.h"
#include "backend/cpu/simd/kernel_table.h"
#include "base/check.h"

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

  [[gnu::noinline]] static Ints byte_dot(Words a, Words b, Ints c) {
    auto sums = __builtin_bit_cast(Words, c);
    for (int shift = 0; shift < 32; shift += 8)
      sums +=
          (a >> shift & 255) * __builtin_bit_cast(Words, __builtin_bit_cast(Ints, b << (24 - shift)) >> 24);
    return __builtin_bit_cast(Ints, sums);
  }
};

// AMX tile registers. Like the hardware, they touch only their configured rows, and abort if unconfigured.
struct EmulatedTiles {
  using Words = Emulated::Words;
  struct Register {
    int count;
    Words lines[kTileWords];
  };
  static inline thread_local Register registers[8];

  static Register& at(int index) {
    FORERUN_CHECK(registers[index].count > 0);
    return registers[index];
  }

  static void configure(const int (&lines)[8]) {
    for (int i = 0; i < 8; ++i) registers[i] = {lines[i], {}};
  }
  template <int R>
  static void load(const void* from, std::int64_t stride) {
    for (int i = 0; i < at(R).count; ++i)
      std::memcpy(&at(R).lines[i], static_cast<const char*>(from) + i * stride, sizeof(Words));
  }
  template <int R>
  static void store(void* to, std::int64_t stride) {
    for (int i = 0; i < at(R).count; ++i)
      std::memcpy(static_cast<char*>(to) + i * stride, &at(R).lines[i], sizeof(Words));
  }
  template <int R>
  static void zero() {
    at(R) = {at(R).count, {}};
  }
  template <int C, int A, int B>
  static void dot_pairs() {
    multiply(at(C), at(A), at(B), EmulatedBf16::dot);
  }
  template <int C, int A, int B>
  static void dot_bytes() {
    multiply(at(C), at(A), at(B), EmulatedBf16::byte_dot);
  }

  template <class Sums>
  static void multiply(Register& c, const Register& a, const Register& b, Sums (*dot)(Words, Words, Sums)) {
    FORERUN_CHECK(c.count == a.count && b.count == kTileWords);
    for (int row = 0; row < c.count; ++row) {
      auto sums = __builtin_bit_cast(Sums, c.lines[row]);
      for (int step = 0; step < kTileWords; ++step)
        sums = dot(b.lines[step], Words{} + a.lines[row][step], sums);
      c.lines[row] = __builtin_bit_cast(Words, sums);
    }
  }
};

struct EmulatedAmx : EmulatedBf16 {
  static constexpr int kPanelVectors = 2;
  using Tiles = EmulatedTiles;
};

}  // namespace

constinit const Kernels kEmulatedAvx512Kernels = kernels_for<Emulated>("emulated-avx512", 8);
constinit const Kernels kEmulatedAmxKernels = kernels_for<EmulatedAmx>("emulated-amx", 16);
constinit const Kernels kEmulatedAvx512Bf16Kernels = kernels_for<EmulatedBf16>("emulated-avx512-bf16", 8);

}  // namespace forerun::cpu
