#pragma once

#include <cstddef>
#include <cstdint>

#include "base/check.h"
#include "base/host_device.h"

namespace forerun {

// A non-owning view of a back end's memory. Only device-side code indexes it; the host uploads and downloads.
template <class T>
struct DeviceSpan {
  T* data = nullptr;
  int size = 0;

  HOST_DEVICE T& operator[](int i) const {
#ifdef __SANITIZE_ADDRESS__
    FORERUN_CHECK(i >= 0 && i < size);
#endif
    return data[i];
  }
  HOST_DEVICE DeviceSpan first(int count) const { return {data, count}; }
};

// A non-owning view of contiguous rows of equal length in a back end's memory.
template <class T>
struct DeviceTable {
  T* data = nullptr;
  int width = 0;

  HOST_DEVICE DeviceSpan<T> operator[](int row) const { return {data + std::int64_t{row} * width, width}; }
};

enum class DType { kF32, kBf16 };

HOST_DEVICE constexpr std::size_t size_of(DType type) { return type == DType::kF32 ? 4 : 2; }

// Strides are multiples of this, so that kernels load whole vectors. The padding holds zeros.
constexpr int kStrideUnit = 64;

// Activations, one row for each token.
struct Matrix {
  void* data = nullptr;
  DType type = DType::kF32;
  int rows = 0;
  int cols = 0;
  int stride = 0;

  template <class T>
  HOST_DEVICE T* row(int i) const {
    return static_cast<T*>(data) + std::int64_t{i} * stride;
  }
  HOST_DEVICE std::size_t row_bytes() const { return size_of(type) * stride; }
  Matrix first(int count) const { return {data, type, count, cols, stride}; }
  Matrix from(int start) const {
    return {static_cast<char*>(data) + start * row_bytes(), type, rows - start, cols, stride};
  }

  // `start` must be a multiple of kStrideUnit.
  Matrix columns(int start, int count) const {
    return {static_cast<char*>(data) + size_of(type) * start, type, rows, count, stride};
  }
  // The `index`-th of several vectors of `width` that lie side by side in a row, each padded to kStrideUnit.
  Matrix part(int index, int width) const { return columns(index * round_up(width, kStrideUnit), width); }
};

inline Matrix matrix_in(void* memory, DType type, int rows, int cols) {
  return {memory, type, rows, cols, round_up(cols, kStrideUnit)};
}

constexpr int width_of_parts(int parts, int width) {
  return (parts - 1) * round_up(width, kStrideUnit) + width;
}

}  // namespace forerun
