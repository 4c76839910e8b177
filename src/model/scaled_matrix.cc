#include "model/scaled_matrix.h"

#include <algorithm>
#include <array>

#include "base/fp8.h"

namespace forerun {
namespace {

std::array<float, 256> values_of_bytes(bool is_fp8) {
  std::array<float, 256> values{};
  for (int byte = 0; byte < 256; ++byte)
    values[byte] = is_fp8 ? fp8_to_float(byte) : static_cast<float>(static_cast<std::int8_t>(byte));
  return values;
}

}  // namespace

FloatReader ScaledMatrix::values() const {
  return [*this](int first, int count, float* out) {
    static const std::array tables{values_of_bytes(false), values_of_bytes(true)};
    const std::array<float, 256>& table = tables[is_fp8 ? 1 : 0];
    std::vector<std::uint8_t> bytes(std::size_t{1} * count * cols);
    read(first, count, bytes.data());
    const std::uint8_t* byte = bytes.data();
    for (int row = first; row < first + count; ++row) {
      const float* scale = &scales[row / block_rows * ceil_div(cols, block_cols)];
      for (int start = 0; start < cols; start += block_cols, ++scale) {
        for (int col = start; col < std::min(start + block_cols, cols); ++col)
          *out++ = *scale * table[*byte++];
      }
    }
  };
}

ByteReader ScaledMatrix::as_stored() const {
  return [*this](int first, int count, std::uint8_t* out, float* out_scales) {
    read(first, count, out);
    for (int row = first; row < first + count; ++row) {
      for (int col = 0; col < cols; col += is_fp8 ? kFp8Inputs : cols)
        *out_scales++ = scales[row / block_rows * ceil_div(cols, block_cols) + col / block_cols];
    }
  };
}

}  // namespace forerun
