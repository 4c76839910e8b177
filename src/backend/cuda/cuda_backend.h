#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace forerun {

struct GpuProblem {
  bool gpu_present;  // so the user may have expected it to work
  std::string reason;
};

// Which bf16 matrices are stored in 12 bits. The choice changes no bit of a result. The gain is known only
// for large matrices on Hopper.
enum class TwelveBits { kWhereFaster, kAlways, kNever };

// Why make_cuda_backend() would fail, if it would.
std::optional<GpuProblem> find_gpu_problem();

// Uses the visible GPU `index`, modulo their number. The threads pack weights.
std::unique_ptr<Backend> make_cuda_backend(int threads, int index = 0,
                                           TwelveBits twelve_bits = TwelveBits::kWhereFaster);

}  // namespace forerun
