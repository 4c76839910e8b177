#include "backend/cpu/dispatch.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cstdlib>
#include <string>

#include "forerun/error.h"

namespace forerun::cpu {
namespace {

#ifdef __x86_64__
// Linux keeps the tile registers only for a process that has asked for them.
bool may_use_amx() {
  constexpr unsigned kBf16TilesAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    const bool has_vnni = __builtin_cpu_supports("avx512vnni");
    const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
    // Intel's bf16 dot product has half the throughput of its fp32 FMAs, and AMD's twice.
    const bool is_intel = __builtin_cpu_is("intel");
    if (has_bf16 && may_use_amx()) found.push_back(&kAmxKernels);
    if (has_bf16 && !is_intel) found.push_back(&kAvx512Bf16Kernels);
    if (has_vnni) found.push_back(&kAvx512VnniKernels);
    found.push_back(&kAvx512Kernels);
    if (has_bf16 && is_intel) found.push_back(&kAvx512Bf16Kernels);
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
