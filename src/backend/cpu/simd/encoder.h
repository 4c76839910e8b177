#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// An encoder's kernels for one matrix row. They load and store whole vectors, and leave zeros in its padding.
template <class Isa>
struct EncoderRows : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;

  static void layer_norm(const float* values, const float* scale, const float* shift, float epsilon, int size,
                         void* out, bool as_floats) {
    const auto width = static_cast<float>(size);
    Floats sums{};
    for (int i = 0; i < size; i += S::kLanes) sums += S::floats(values + i);
    const float mean = S::sum_of(sums) / width;
    const auto centred = [&](int i) { return S::first_lanes(S::floats(values + i) - mean, size - i); };
    Floats squares{};
    for (int i = 0; i < size; i += S::kLanes) squares = Isa::fma(centred(i), centred(i), squares);
    const float factor = 1 / __builtin_sqrtf(S::sum_of(squares) / width + epsilon);
    for (int i = 0; i < size; i += S::kLanes) {
      const Floats normed =
          S::first_lanes(Isa::fma(centred(i) * factor, S::floats(scale + i), S::floats(shift + i)), size - i);
      as_floats ? S::store(static_cast<float*>(out) + i, normed) : S::store_activations(out, i, normed);
    }
  }

  // The exact GELU, (x + |x| erf(|x| / sqrt 2)) / 2. Formula 7.1.28 of Abramowitz and Stegun gives erf within
  // 3e-7, as 1 - p^-16 for a polynomial p.
  static void gelu(const float* in, int size, void* activations) {
    for (int i = 0; i < size; i += S::kLanes) {
      const Floats x = S::floats(in + i);
      const Floats magnitude = S::max(x, -x);
      const Floats z = magnitude * 0.70710678F;
      Floats p = S::all(0.0000430638F);
#pragma GCC unroll 6
      for (const float term : kErfTerms) p = Isa::fma(p, z, S::all(term));
#pragma GCC unroll 4
      for (int squaring = 0; squaring < 4; ++squaring) p *= p;
      S::store_activations(activations, i, 0.5F * (x + magnitude - magnitude / p));
    }
  }

  // GELU with the tanh approximation, written as a sigmoid.
  static void tanh_gelu(const float* in, int size, void* activations) {
    for (int i = 0; i < size; i += S::kLanes) {
      const Floats x = S::floats(in + i);
      S::store_activations(activations, i,
                           x / (1.0F + S::exp(-x * (kGeluGate.linear + kGeluGate.cubic * x * x))));
    }
  }

 private:
  static constexpr float kErfTerms[] = {0.0002765672F, 0.0001520143F, 0.0092705272F,
                                        0.0422820123F, 0.0705230784F, 1};
};

}  // namespace forerun::cpu
