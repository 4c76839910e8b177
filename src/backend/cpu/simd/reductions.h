#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Reductions over one matrix row. They load whole vectors, and so read into its padding.
template <class Isa>
struct Reductions : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;

  static void rms_norm(const float* in, const float* scale, const float* shift, float epsilon, int size,
                       void* out, bool as_floats) {
    Floats squares{};
    for (int i = 0; i < size && scale != nullptr; i += S::kLanes)
      squares = Isa::fma(S::floats(in + i), S::floats(in + i), squares);
    const float factor = 1 / __builtin_sqrtf(S::sum_of(squares) / static_cast<float>(size) + epsilon);
    for (int i = 0; i < size; i += S::kLanes) {
      Floats value = scale == nullptr
                         ? S::floats(in + i)
                         : S::first_lanes(S::floats(in + i) * factor * S::floats(scale + i), size - i);
      if (shift != nullptr) value += S::floats(shift + i);
      as_floats ? S::store(static_cast<float*>(out) + i, value) : S::store_activations(out, i, value);
    }
  }

  static Summary summarize(const float* logits, int size) {
    const int whole = (size - 1) / S::kLanes * S::kLanes;
    Floats tail = S::floats(logits + whole);
    for (int lane = size - whole; lane < S::kLanes; ++lane) tail[lane] = -S::kInfinity;

    Floats tops = tail;
    for (int i = 0; i < whole; i += S::kLanes) tops = S::max(tops, S::floats(logits + i));
    const float top = S::max_of(tops);
    Floats sums = S::exp(tail - top);
    for (int i = 0; i < whole; i += S::kLanes) sums += S::exp(S::floats(logits + i) - top);
    int best = 0;
    while (best < size - 1 && logits[best] != top) ++best;
    return {best, __builtin_logf(S::sum_of(sums))};
  }
};

}  // namespace forerun::cpu
