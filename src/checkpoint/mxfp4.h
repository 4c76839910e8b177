#pragma once

#include <cmath>

#include "ops/codes.h"

// Floats of 4 bits, of which 32 share a power of two.
namespace forerun {

inline float mxfp4_step(int exponent) { return std::ldexp(1.0F, exponent - 128); }

// From two codes in each byte, the first in its lower half.
inline void decode_mxfp4(const std::uint8_t* pairs, const std::uint8_t* exponents, int count, CodeRows out) {
  for (int i = 0; i < count; ++i) out.codes[i] = kTwiceE2M1[pairs[i / 2] >> i % 2 * 4 & 15];
  for (int i = 0; i < count / kLeastSpan; ++i) {
    out.steps[i] = mxfp4_step(exponents[i * kLeastSpan / kMxfp4.span]);
    out.lows[i] = static_cast<float>(-kMxfp4.zero) * out.steps[i];
  }
}

}  // namespace forerun
