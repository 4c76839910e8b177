#pragma once

namespace forerun::cuda {

// Returns a pointer to global memory, and keeps the compiler from computing it later than here. A short
// kernel's time is mostly the instructions after wait_for_earlier_kernels(), so it finds its addresses
// before.
template <class T>
__device__ T* hoisted(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

}  // namespace forerun::cuda
