#include "backend/cpu/dispatch.h"

#include <cstdlib>
#include <string>

#include "forerun/error.h"

namespace forerun::cpu {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    found.push_back(&kAvx512Kernels);
    // Intel's bf16 dot product has half the throughput of its fp32 FMAs, and AMD's twice.
    const auto place = __builtin_cpu_is("intel") ? found.end() : found.begin();
    if (__builtin_cpu_supports("avx512bf16")) found.insert(place, &kAvx512Bf16Kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2Kernels);
#elif defined(__aarch64__)
  found.push_back(&kNeonKernels);
#endif
  found.push_back(&kPortableKernels);
  return found;
}

const Kernels& chosen_kernels() {
  const char* variable = std::getenv("FORERUN_CPU");
  const std::string wanted = variable == nullptr ? "" : variable;
  std::string names;
  for (const Kernels* kernels : supported_kernels()) {
    if (wanted.empty() || wanted == kernels->name) return *kernels;
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw Error("FORERUN_CPU is \"" + wanted + "\", but this CPU runs only " + names +
              "; name one of them or unset it");
}

}  // namespace forerun::cpu
