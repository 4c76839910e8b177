#pragma once

#include "backend/cpu/kernels.h"

// The AVX-512 and AMX kernels with their intrinsics emulated, so that any machine can test their tiling and
// layouts.
namespace forerun::cpu {

extern const Kernels kEmulatedAvx512Kernels;
extern const Kernels kEmulatedAvx512Bf16Kernels;
extern const Kernels kEmulatedAmxKernels;

}  // namespace forerun::cpu
