#pragma once

#include "backend/cpu/kernels.h"

// The AVX-512 kernels with their two intrinsics spelled out, so that any machine tests their tiles and
// layouts.
namespace forerun::cpu {

extern const Kernels kEmulatedAvx512Kernels;
extern const Kernels kEmulatedAvx512Bf16Kernels;
extern const Kernels kEmulatedAmxKernels;

}  // namespace forerun::cpu
