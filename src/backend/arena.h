#pragma once

#include <cstddef>
#include <vector>

#include "backend/backend.h"

namespace forerun {

// Owns zeroed buffers of a back end, and hands out views of them.
class Arena {
 public:
  explicit Arena(Backend& backend) : backend_(&backend) {}

  // An arena that only adds up what it is asked for, to learn what a set of buffers would take.
  static Arena counting() { return {}; }

  std::size_t bytes() const { return bytes_; }

  void* raw(std::size_t bytes) {
    bytes_ += bytes;
    return backend_ == nullptr ? nullptr : owned_.emplace_back(backend_->allocate(bytes)).get();
  }

  template <class T>
  DeviceSpan<T> span(int size) {
    return {static_cast<T*>(raw(sizeof(T) * size)), size};
  }

  template <class T>
  DeviceTable<T> table(int rows, int width) {
    return {static_cast<T*>(raw(sizeof(T) * rows * width)), width};
  }

  Matrix matrix(DType type, int rows, int cols) {
    return matrix_in(raw(size_of(type) * rows * round_up(cols, kStrideUnit)), type, rows, cols);
  }

  // Uploads `values`, padded with zeros like a matrix row.
  template <class T>
  DeviceSpan<T> copy_of(const std::vector<T>& values) {
    const auto size = static_cast<int>(values.size());
    const DeviceSpan<T> copy = span<T>(round_up(size, kStrideUnit)).first(size);
    if (backend_ != nullptr) backend_->upload(copy.data, values.data(), sizeof(T) * size);
    return copy;
  }

 private:
  Arena() = default;

  Backend* backend_ = nullptr;
  std::vector<Memory> owned_;
  std::size_t bytes_ = 0;
};

template <class T>
void upload(Backend& backend, DeviceSpan<T> target, const std::vector<T>& values) {
  FORERUN_CHECK(values.size() <= static_cast<std::size_t>(target.size));
  backend.upload(target.data, values.data(), sizeof(T) * values.size());
}

}  // namespace forerun
