#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// The kernels of a Gated DeltaNet. A lane has one column of the state. Even and odd rows have separate sums,
// so that enough FMAs are in flight.
template <class Isa>
struct DeltaRule : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  static constexpr int kVectors = kStripCols / S::kLanes;

  static float convolve(const Convolution& conv) {
    Floats squares{};
    S::for_each_vector(conv.end - conv.first, [&](int i, auto count) {
      const int col = conv.first + i;
      const auto read = [&](const float* row) { return S::some_floats(row + col, count); };
      Floats sum{};
      for (int back = 0; back < kMaxTaps && conv.tokens[back] != nullptr; ++back)
        sum = Isa::fma(read(conv.filters + back * conv.channels), read(conv.tokens[back]), sum);
      sum /= 1.0F + S::exp(-sum);
      squares = Isa::fma(sum, sum, squares);
      __builtin_memcpy(conv.out + col, &sum, count() * sizeof(float));
    });
    return S::sum_of(squares);
  }

  static void step(const DeltaStep& given, float* strip) {
    const DeltaStep token = given;
    const float decay = token.factors[0];
    float values[kStripCols] = {};
    __builtin_memcpy(values, token.value, sizeof(float) * token.cols);
    Floats sums[2][kVectors] = {};
    for_each(token, strip, [&](int row, int odd, int v, float* at) {
      sums[odd][v] = Isa::fma(S::floats(at), S::all(token.key[row]), sums[odd][v]);
    });
    Floats deltas[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      deltas[v] = (S::floats(values + v * S::kLanes) - (sums[0][v] + sums[1][v]) * decay) * token.factors[1];
      sums[0][v] = sums[1][v] = Floats{};
    }
    for_each(token, strip, [&](int row, int odd, int v, float* at) {
      const Floats next = Isa::fma(S::all(token.key[row]), deltas[v], S::floats(at) * decay);
      S::store(at, next);
      sums[odd][v] = Isa::fma(next, S::all(token.query[row]), sums[odd][v]);
    });
    if (token.out == nullptr) return;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) S::store(values + v * S::kLanes, sums[0][v] + sums[1][v]);
    __builtin_memcpy(token.out, values, sizeof(float) * token.cols);
  }

 private:
  [[gnu::always_inline]] static void for_each(const DeltaStep& token, float* strip, auto visit) {
    for (int row = 0; row < token.key_width; row += 2, strip += 2 * kStripCols) {
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kVectors; ++i)
        visit(row + i / kVectors, i / kVectors, i % kVectors, strip + i * S::kLanes);
    }
  }
};

}  // namespace forerun::cpu
