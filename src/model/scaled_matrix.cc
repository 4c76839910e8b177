#include "model/scaled_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace forerun {
namespace {

// E4M3 has no infinities, and only its largest pattern is NaN.
std::array<float, 256> values_of_bytes(bool is_fp8) {
  std::array<float, 256> values{};
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = byte >> 3 & 15;
    const float size =
        (byte & 127) == 127
            ? NAN
            : std::ldexp(static_cast<float>((byte & 7) + (exponent > 0 ? 8 : 0)), std::max(exponent, 1) - 10);
    values[byte] = !is_fp8 ? static_cast<float>(static_cast<std::int8_t>(byte)) : byte < 128 ? size : -size;
  }
  return values;
}

}  // namespace

RowReader ScaledMatrix::widened() const {
  return [*this](int first, int count, Bf16* out) {
    static const std::array tables{values_of_bytes(false), values_of_bytes(true)};
    const std::array<float, 256>& values = tables[is_fp8 ? 1 : 0];
    std::vector<std::uint8_t> bytes(std::size_t{1} * count * cols);
    read(first, count, bytes.data());
    const std::uint8_t* byte = bytes.data();
    for (int row = first; row < first + count; ++row) {
      const float* scale = &scales[row / block_rows * ceil_div(cols, block_cols)];
      for (int start = 0; start < cols; start += block_cols, ++scale) {
        for (int col = start; col < std::min(start + block_cols, cols); ++col)
          *out++ = to_bf16(*scale * values[*byte++]);
      }
    }
  };
}

ByteRows ScaledMatrix::whole_numbers() const {
  ByteRows result{ScaledMatrix{rows, cols, is_fp8, read, rows, cols, {1}}.widened()};
  for (int row = 0; row < rows; ++row) result.scales.push_back(scales[row / block_rows]);
  return result;
}

}  // namespace forerun
