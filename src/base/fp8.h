#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

// FP8 here is E4M3. It has no infinities, and NaN is the pattern with all exponent and mantissa bits set.
namespace forerun {

constexpr float kLargestFp8 = 448;

inline float fp8_to_float(std::uint8_t byte) {
  if ((byte & 127) == 127) return NAN;
  const int exponent = byte >> 3 & 15;
  const float size =
      std::ldexp(static_cast<float>((byte & 7) + (exponent > 0 ? 8 : 0)), std::max(exponent, 1) - 10);
  return byte < 128 ? size : -size;
}

// Rounds to the nearest FP8 value, ties to even, and saturates.
inline float nearest_fp8(float value) {
  const float step = std::ldexp(1.0F, std::clamp(std::ilogb(value), -6, 8) - 3);
  return std::clamp(std::nearbyint(value / step) * step, -kLargestFp8, kLargestFp8);
}

}  // namespace forerun
