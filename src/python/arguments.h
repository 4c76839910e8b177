#pragma once

#include <map>
#include <string>

#include "backend/backend.h"
#include "ops/interop/sampling.h"
#include "python/bindings.h"

namespace forerun::python {

// One keyword argument of an op. It converts to the view in the op's struct, and None to an empty view.
class Argument {
 public:
  explicit Argument(py::handle value) {
    if (py::isinstance<py::capsule>(value)) {
      tensor_ = &tensor_in(value);
    } else if (py::isinstance<Weight>(value)) {
      weight_ = value.cast<const Weight*>();
    } else if (!value.is_none()) {
      number_ = value.cast<double>();
    }
  }

  int integer() const { return static_cast<int>(number_); }
  float real() const { return static_cast<float>(number_); }
  const Weight& weight() const { return *weight_; }

  int size(int axis) const { return tensor_ == nullptr ? 0 : static_cast<int>(tensor_->shape[axis]); }
  std::int64_t stride(int axis) const { return size(axis) > 1 ? tensor_->strides[axis] : 0; }
  template <class T>
  T* data() const {
    return tensor_ == nullptr ? nullptr : data_of<T>(*tensor_);
  }

  template <class T>
  operator DeviceSpan<T>() const {
    return {elements<T>(1), size(0)};
  }
  template <class T>
  operator interop::Grid<T>() const {
    return {elements<T>(2), size(0), size(1)};
  }
  template <class T>
  operator interop::Grids<T>() const {
    return {elements<T>(3), size(0), size(1), size(2)};
  }
  template <class T>
  operator interop::PerRow<T>() const {
    return {{elements<T>(1), size(0)}, static_cast<T>(number_)};
  }

  // The tensor's rows must already be padded as the kernels require.
  Matrix matrix() const {
    const DType type = tensor_->dtype.code == kDLBfloat ? DType::kBf16 : DType::kF32;
    return {data<char>(), type, size(0), size(1),
            size(0) > 1 ? static_cast<int>(stride(0)) : round_up(size(1), kStrideUnit)};
  }

 private:
  template <class T>
  T* elements(int axes) const {
    FORERUN_CHECK(tensor_ == nullptr || (tensor_->ndim == axes && tensor_->dtype.bits == 8 * sizeof(T)));
    return data<T>();
  }

  const DLTensor* tensor_ = nullptr;
  const Weight* weight_ = nullptr;
  double number_ = 0;
};

// An op's keyword arguments. They borrow from the Python call, and can be read without the GIL.
class Arguments {
 public:
  explicit Arguments(const py::kwargs& given) {
    for (const auto& [name, value] : given) named_.try_emplace(name.cast<std::string>(), value);
  }

  const Argument& operator[](const char* name) const { return named_.at(name); }

 private:
  std::map<std::string, Argument> named_;
};

// The ops that forerun.ops can run on a back end, by name.
using OpBinding = void (*)(Backend& backend, const Arguments& arguments);
using OpTable = std::map<std::string, OpBinding>;

OpTable interop_ops();
OpTable layer_ops();

}  // namespace forerun::python
