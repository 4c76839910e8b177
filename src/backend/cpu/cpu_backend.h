#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/dispatch.h"

namespace forerun {

std::unique_ptr<Backend> make_cpu_backend(int threads, const cpu::Kernels& kernels = cpu::chosen_kernels());

}  // namespace forerun
