#include "base/host_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <limits>

#include "base/cgroup.h"
#include "base/host_device.h"
#include "base/option_error.h"
#include "base/status_file.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace forerun {

Memory allocate_host(std::size_t bytes, Pages pages) {
  // Linux aligns a mapping to huge pages when its length is a multiple of them. One spare byte makes room
  // for the sanitizer's red zone.
  const std::size_t mapped = round_up(bytes + 1, std::size_t{pages == Pages::kHuge ? 2U << 20 : 4096U});
  void* data =
      mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    throw OptionError("out of memory: cannot take another " + format_bytes(static_cast<double>(bytes)) +
                      "; free some, or use a smaller model, --max-model-len or --max-batch");
  }
  madvise(data, mapped, MADV_NOHUGEPAGE);
  if (pages == Pages::kHuge) madvise(data, bytes, MADV_HUGEPAGE);  // a partial last huge page stays small
  ASAN_POISON_MEMORY_REGION(static_cast<char*>(data) + bytes, mapped - bytes);
  return {data, [=](void* start) {
            ASAN_UNPOISON_MEMORY_REGION(static_cast<char*>(start) + bytes, mapped - bytes);
            munmap(start, mapped);
          }};
}

std::size_t free_host_memory() {
  std::size_t free = std::numeric_limits<std::size_t>::max();
  const auto respect = [&](std::size_t limit, std::size_t used) {
    free = std::min(free, limit - std::min(limit, used));
  };
  if (const auto kib = read_figure("/proc/meminfo", "MemAvailable:")) respect(*kib * 1024, 0);
  if (const auto allowed = cgroup_free_memory()) respect(*allowed, 0);
  for (const auto& [resource, label] : {std::pair{RLIMIT_AS, "VmSize:"}, std::pair{RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    respect(limit.rlim_cur, read_figure("/proc/self/status", label).value_or(0) * 1024);
  }
  return free;
}

std::size_t total_host_memory() {
  const auto machine = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return std::min(machine, cgroup_total_memory().value_or(machine));
}

std::string format_bytes(double bytes) {
  std::array<char, 48> text{};
  if (bytes >= 1e9) {
    std::snprintf(text.data(), text.size(), "%.1f GB", bytes / 1e9);
  } else if (bytes < 1e6) {
    std::snprintf(text.data(), text.size(), bytes >= 1e4 ? "%.0f kB" : "%.1f kB", bytes / 1e3);
  } else {
    std::snprintf(text.data(), text.size(), bytes >= 1e7 ? "%.0f MB" : "%.1f MB", bytes / 1e6);
  }
  return text.data();
}

}  // namespace forerun
