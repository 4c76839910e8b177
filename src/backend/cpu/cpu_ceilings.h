#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/thread_pool.h"

namespace forerun::cpu {

std::unique_ptr<Ceilings> make_ceilings(const Kernels& kernels, ThreadPool& pool);

}  // namespace forerun::cpu
