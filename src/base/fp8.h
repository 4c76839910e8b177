#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

// E4M3, which has no infinities, and only its largest pattern is NaN.
namespace forerun {

constexpr float kLargestFp8 = 448;

inline float fp8_to_float(std::uint8_t byte) {
  if ((byte & 127) == 127) return NAN;
  const int exponent = byte >> 3 & 15;
  const float size =
      std::ldexp(static_cast<float>((byte & 7) + (exponent > 0 ? 8 : 0)), std::max(exponent, 1) - 10);
  return byte < 128 ? size : -size;
}

// Ties go to even.
inline float nearest_fp8(float value) {
  const float step = std::ldexp(1.0F, std::clamp(std::ilogb(value), -6, 8) - 3);
  return std::clamp(std::nearbyint(value / step) * step, -kLargestFp8, kLargestFp8);
}

}  // namespace forerun
