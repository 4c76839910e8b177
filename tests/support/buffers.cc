#include "support/buffers.h"

#include <algorithm>
#include <cmath>

#include "base/fp8.h"
#include "base/random.h"

namespace forerun {

Floats random_floats(std::uint64_t seed, int size, float scale) {
  Floats values(size);
  const std::uint64_t key = random_bits(seed, 0);
  for (int i = 0; i < size; ++i) values[i] = to_float(to_bf16((2 * random_fraction(key, i) - 1) * scale));
  return values;
}

Rows random_rows(std::uint64_t seed, int rows, int cols, float scale) {
  Rows values(rows);
  for (int row = 0; row < rows; ++row) values[row] = random_floats(random_bits(seed, row), cols, scale);
  return values;
}

Rows on_fp8_grid(Rows rows) {
  for (Floats& row : rows) {
    for (float& value : row) value = nearest_fp8(value * 512) / 512;
    if (row[0] != 0 || row.back() != 0) row[0] = kLargestFp8 / 512;
  }
  return rows;
}

ByteReader random_bytes(int seed, Precision precision, int inputs) {
  return [=](int first, int count, std::uint8_t* bytes, float* scales) {
    for (int row = first; row < first + count; ++row) {
      const std::uint64_t key = random_bits(7, seed + row);
      for (int i = 0; i < inputs; ++i) {
        const auto byte = static_cast<std::uint8_t>(random_word(key, i));
        *bytes++ = precision == Precision::kFp8 && (byte & 127) == 127 ? 0 : byte;  // avoids the code for NaN
      }
      for (int i = 0; i < scales_in_row(precision, inputs); ++i)
        *scales++ = (1 + random_fraction(~key, i)) / (100 * std::sqrt(static_cast<float>(inputs)));
    }
  };
}

Matrix upload_rows(Backend& backend, Arena& arena, DType type, const Rows& rows) {
  const Matrix matrix = arena.matrix(type, static_cast<int>(rows.size()), static_cast<int>(rows[0].size()));
  Floats flat(rows.size() * matrix.stride);
  for (std::size_t row = 0; row < rows.size(); ++row)
    std::ranges::copy(rows[row], &flat[row * matrix.stride]);
  std::vector<Bf16> rounded(flat.size());
  std::ranges::transform(flat, rounded.begin(), to_bf16);
  backend.upload(matrix.data, type == DType::kF32 ? static_cast<void*>(flat.data()) : rounded.data(),
                 flat.size() * size_of(type));
  return matrix;
}

Rows download_rows(Backend& backend, Matrix matrix) {
  Floats flat(std::size_t{1} * matrix.rows * matrix.stride);
  if (matrix.type == DType::kF32) {
    download_bytes(backend, flat.data(), matrix.data, flat.size() * sizeof(float));
  } else {
    std::ranges::transform(
        download(backend, DeviceSpan<Bf16>{matrix.row<Bf16>(0), static_cast<int>(flat.size())}), flat.begin(),
        to_float);
  }
  Rows rows;
  for (auto row = flat.begin(); row != flat.end(); row += matrix.stride) {
    FORERUN_CHECK(
        std::all_of(row + matrix.cols, row + matrix.stride, [](float padding) { return padding == 0; }));
    rows.emplace_back(row, row + matrix.cols);
  }
  return rows;
}

void download_bytes(Backend& backend, void* host, const void* device, std::size_t bytes) {
  const Memory target = backend.allocate_download_target(bytes);
  backend.download(target.get(), device, bytes);
  const std::unique_ptr<Fence> arrived = backend.make_fence();
  arrived->record();
  arrived->wait();
  std::memcpy(host, target.get(), bytes);
}

float relative_error(const Rows& actual, const Rows& expected) {
  FORERUN_CHECK(actual.size() == expected.size() && !actual.empty());
  float error = 0;
  float magnitude = 0;
  for (std::size_t row = 0; row < actual.size(); ++row) {
    FORERUN_CHECK(actual[row].size() == expected[row].size());
    for (std::size_t col = 0; col < actual[row].size(); ++col) {
      const float difference = std::abs(actual[row][col] - expected[row][col]);
      if (std::isnan(difference)) return difference;
      error = std::max(error, difference);
      magnitude = std::max(magnitude, std::abs(expected[row][col]));
    }
  }
  return error / magnitude;
}

}  // namespace forerun
