#pragma once

// Marks code that both the C++ and the CUDA compiler build.
#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

// Unrolls the next loop on a GPU, where an array stays in registers only if its indices are constants.
#ifdef __CUDA_ARCH__
#define FORERUN_UNROLL _Pragma("unroll")
#else
#define FORERUN_UNROLL
#endif

namespace forerun {

template <class T>
HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
HOST_DEVICE constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}

template <class T>
HOST_DEVICE constexpr T round_up(T value, T unit) {
  return ceil_div(value, unit) * unit;
}

}  // namespace forerun
