// Takes the place of the CUDA back end in a build without nvcc.
#include <filesystem>

#include "backend/cuda/cuda_backend.h"
#include "base/option_error.h"

namespace forerun {
namespace {

constexpr const char* kReason =
    "this build has no CUDA; put nvcc on PATH, delete the build folder and run make again";

}  // namespace

std::optional<GpuProblem> find_gpu_problem() {
  return GpuProblem{std::filesystem::exists("/dev/nvidiactl"), kReason};
}

std::unique_ptr<Backend> make_cuda_backend(int, int, TwelveBits) {
  throw OptionError(std::string("cannot use the GPU: ") + kReason + ", or use --device cpu");
}

}  // namespace forerun
