#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "backend/arena.h"

namespace forerun {

using Floats = std::vector<float>;
using Rows = std::vector<Floats>;

// Uniform in [-scale, scale], and exact in bf16, so that every back end is given the same numbers.
Floats random_floats(std::uint64_t seed, int size, float scale = 1);
Rows random_rows(std::uint64_t seed, int rows, int cols, float scale = 1);

// Adjusts values in [-1, 1] so that quantising each row to FP8 is exact.
Rows on_fp8_grid(Rows rows);

// Random int8 or FP8 weights with their scales. Row i depends only on `seed` + i.
ByteReader random_bytes(int seed, Precision precision, int inputs);

Matrix upload_rows(Backend& backend, Arena& arena, DType type, const Rows& rows);
// Checks that the padding still holds zeros.
Rows download_rows(Backend& backend, Matrix matrix);

void download_bytes(Backend& backend, void* host, const void* device, std::size_t bytes);

template <class T>
std::vector<T> download(Backend& backend, DeviceSpan<T> span) {
  std::vector<T> values(span.size);
  download_bytes(backend, values.data(), span.data, sizeof(T) * span.size);
  return values;
}

// The largest difference between two elements, over the largest magnitude in `expected`. NaN if there is one.
float relative_error(const Rows& actual, const Rows& expected);

// The relative error allowed for rounding an output to `type` once, plus that of accumulating in fp32. Tensor
// cores accumulate FP8 products with only about 14 bits.
inline float tolerance_of(DType type, Precision precision = Precision::kBf16) {
  return (type == DType::kBf16 ? 0x1p-8F : 0) + (precision == Precision::kFp8 ? 1e-3F : 2e-5F);
}

}  // namespace forerun
