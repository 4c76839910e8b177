#pragma once

#include <cxxabi.h>
#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

// The module forerun._core. It is private to the package, whose Python code has checked all tensors.
namespace forerun::python {

namespace py = pybind11;

void bind_engine(py::module_& module);
void bind_ops(py::module_& module);

// Releases the GIL for a scope. At exit, Python ends a daemon thread that asks for the GIL by unwinding its
// stack. Inside the destructor of pybind11's guard that aborts the process, so this one parks the thread.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (const abi::__forced_unwind&) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// The tensor in a DLPack capsule. It is valid while the capsule lives.
inline const DLTensor& tensor_in(py::handle capsule) {
  return py::cast<py::capsule>(capsule).get_pointer<DLManagedTensor>()->dl_tensor;
}

template <class T>
T* data_of(const DLTensor& tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data) + tensor.byte_offset);
}

}  // namespace forerun::python
