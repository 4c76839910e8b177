#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/host_device.h"

namespace forerun {

// bfloat16: the upper 16 bits of a float.
struct Bf16 {
  std::uint16_t bits;
};

HOST_DEVICE inline std::uint32_t bits_of(float value) {
  std::uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

HOST_DEVICE inline float float_from_bits(std::uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

HOST_DEVICE inline float to_float(Bf16 value) { return float_from_bits(std::uint32_t{value.bits} << 16); }

// Rounds to nearest, ties to even.
HOST_DEVICE inline Bf16 to_bf16(float value) {
  const std::uint32_t bits = bits_of(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return {0x7fc0};  // rounding could carry a NaN into a number
  return {static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16)};
}

HOST_DEVICE inline float half_to_float(std::uint16_t half) {
  const std::uint32_t magnitude = std::uint32_t{half & 0x7fffU} << 13;
  const bool finite = (half & 0x7c00U) != 0x7c00U;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormal halves.
  const float value =
      finite ? float_from_bits(magnitude) * 0x1p112F : float_from_bits(magnitude | 0x7f800000U);
  return (half & 0x8000U) != 0 ? -value : value;
}

}  // namespace forerun
