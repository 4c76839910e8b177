#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

// The module forerun._core. It is private to the package, whose Python code has checked all tensors.
namespace forerun::python {

namespace py = pybind11;

void bind_engine(py::module_& module);
void bind_ops(py::module_& module);

// Borrowed from a DLPack capsule, for as long as that lives.
inline const DLTensor& tensor_in(py::handle capsule) {
  return py::cast<py::capsule>(capsule).get_pointer<DLManagedTensor>()->dl_tensor;
}

template <class T>
T* data_of(const DLTensor& tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data) + tensor.byte_offset);
}

}  // namespace forerun::python
