#pragma once

#include <cstdint>

#include "base/bf16.h"
#include "base/host_device.h"

namespace forerun {

// The rows of a table that is only looked up, in about the size that its checkpoint has. A row has its
// scales, and then `bits` for each value.
struct TableRows {
  enum class Kind {
    kBf16,
    kFp8,    // a float scale for each span
    kCodes,  // for each span a step in bf16, and a low unless there is a zero point
  };

  const std::uint8_t* data = nullptr;  // a byte may be read past the last row
  Kind kind = Kind::kBf16;
  int bits = 16;
  int span = 1;
  int zero = -1;
  bool has_codebook = false;
  std::uint8_t codebook[16] = {};
  int scale_bytes = 0;
  int row_bytes = 0;  // a multiple of the scales' size

  HOST_DEVICE float at(std::int64_t index, int col) const {
    const std::uint8_t* row = data + index * row_bytes;
    const auto* halves = reinterpret_cast<const Bf16*>(row);
    if (kind == Kind::kBf16) return to_float(halves[col]);
    const std::uint8_t* bytes = row + scale_bytes + col * bits / 8;
    const std::uint32_t stored = (bytes[0] | bytes[1] << 8) >> col * bits % 8 & ((1U << bits) - 1);
    if (kind == Kind::kFp8) {
      // E4M3's bits, in the places of a float's, are 2^120 times too small.
      const float value = float_from_bits((stored & 128) << 24 | (stored & 127) << 20) * 0x1p120F;
      return value * reinterpret_cast<const float*>(row)[col / span];
    }
    const int code = has_codebook ? codebook[stored] : static_cast<int>(stored);
    if (zero >= 0) return to_float(halves[col / span]) * static_cast<float>(code - zero);
    return to_float(halves[col / span * 2]) * static_cast<float>(code) + to_float(halves[col / span * 2 + 1]);
  }
};

}  // namespace forerun
