#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "base/bf16.h"

namespace forerun {

// Whether no value is a NaN or an infinity. `dtype` is as safetensors names it; integers are always finite.
// It looks at eight bytes at a time, since every weight passes through here.
inline bool are_finite(std::string_view dtype, std::span<const std::byte> values) {
  // `bits` masks each value's exponent, which is all ones in a NaN or an infinity (in FP8, so is the
  // mantissa). Adding 1 to the masked field overflows into the sign bit only if the field is all ones.
  const std::uint64_t bits = dtype == "BF16"      ? 0x7f807f807f807f80
                             : dtype == "F16"     ? 0x7c007c007c007c00
                             : dtype == "F32"     ? 0x7f8000007f800000
                             : dtype == "F8_E4M3" ? 0x7f7f7f7f7f7f7f7f
                                                  : 0;
  const std::uint64_t lowest = bits & ~(bits << 1);
  const std::uint64_t signs = bits << 1 & ~bits;
  std::uint64_t carries = 0;
  const auto take = [&](std::size_t start, std::size_t size) {
    std::uint64_t word = 0;
    std::memcpy(&word, &values[start], size);
    carries |= (word & bits) + lowest;
  };
  const std::size_t whole = values.size() / 8 * 8;
#pragma GCC unroll 4
  for (std::size_t start = 0; start < whole; start += 8) take(start, 8);
  if (whole < values.size()) take(whole, values.size() - whole);
  return (carries & signs) == 0;
}

inline bool are_finite(std::span<const Bf16> values) { return are_finite("BF16", std::as_bytes(values)); }
inline bool are_finite(std::span<const float> values) { return are_finite("F32", std::as_bytes(values)); }

}  // namespace forerun
