#include "support/backends.h"

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "support/emulated_kernels.h"

namespace forerun {

std::vector<std::string> fast_backends() {
#ifdef __aarch64__
  return {"neon", "portable"};
#else
  return {"avx2",
          "avx512",
          "avx512_vnni",
          "avx512_bf16",
          "amx",
          "emulated_avx512",
          "emulated_avx512_bf16",
          "emulated_amx",
          "portable",
          "cuda"};
#endif
}

std::vector<std::string> all_backends() {
  std::vector<std::string> names = fast_backends();
  names.emplace_back("reference");
  return names;
}

std::unique_ptr<Backend> OnEachBackend::with_threads(int threads) {
  std::string name = GetParam();
  if (name == "reference") return make_reference_backend();
  if (name == "cuda") return find_gpu_problem() ? nullptr : make_cuda_backend(threads);
  std::ranges::replace(name, '_', '-');
  std::vector<const cpu::Kernels*> available = cpu::supported_kernels();
  available.insert(available.end(), {&cpu::kEmulatedAvx512Kernels, &cpu::kEmulatedAvx512Bf16Kernels,
                                     &cpu::kEmulatedAmxKernels});
  const auto found = std::ranges::find(available, name, &cpu::Kernels::name);
  return found == available.end() ? nullptr : make_cpu_backend(threads, **found);
}

void OnEachBackend::SetUp() {
  backend_ = with_threads(1);
  if (!backend_) GTEST_SKIP() << "this machine or build has no " << GetParam();
}

}  // namespace forerun
