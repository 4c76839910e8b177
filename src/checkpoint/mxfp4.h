#pragma once

#include <cmath>

#include "ops/codes.h"

// MXFP4: FP4 (E2M1) values, in blocks of 32 that share a power-of-two scale.
namespace forerun {

// Half the scale, since the codes stand for twice the FP4 values.
inline float mxfp4_step(int exponent) { return std::ldexp(1.0F, exponent - 128); }

// Each byte of `pairs` holds two values, the first in its low nibble.
inline void decode_mxfp4(const std::uint8_t* pairs, const std::uint8_t* exponents, int count, CodeRows out) {
  for (int i = 0; i < count; ++i) out.codes[i] = kTwiceE2M1[pairs[i / 2] >> i % 2 * 4 & 15];
  for (int i = 0; i < count / kLeastSpan; ++i) {
    out.steps[i] = mxfp4_step(exponents[i * kLeastSpan / kMxfp4.span]);
    out.lows[i] = static_cast<float>(-kMxfp4.zero) * out.steps[i];
  }
}

}  // namespace forerun
