#pragma once

#include <vector>

#include "backend/cpu/kernels.h"

namespace forerun::cpu {

// The kernels that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// The fastest, or those that the variable FORERUN_CPU names. Instruction sets round differently, so naming
// one gives the same tokens on different machines.
const Kernels& chosen_kernels();

}  // namespace forerun::cpu
