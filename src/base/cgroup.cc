#include "base/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

#include "base/host_device.h"
#include "base/status_file.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;

// Adds the folders from `mount` down to the cgroup at `path`. A container may have only its own subtree
// mounted while /proc gives the host's whole path, so this takes the longest suffix of `path` that exists.
void add_cgroup_folders(const fs::path& mount, const fs::path& path, std::vector<fs::path>& folders) {
  folders.push_back(mount);
  for (auto first = path.begin(); first != path.end(); ++first) {
    std::vector<fs::path> below;
    for (auto name = first; name != path.end(); ++name)
      below.push_back((below.empty() ? mount : below.back()) / *name);
    if (std::error_code error; !fs::is_directory(below.back(), error)) continue;
    folders.insert(folders.end(), below.begin(), below.end());
    return;
  }
}

// This process's cgroups and their ancestors, in the v2 hierarchy and in the v1 hierarchy of `controller`.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  const fs::path mounts = root / "sys/fs/cgroup";
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  // A line is "4:cpu,cpuacct:/path" in v1, and "0::/path" in v2.
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    const fs::path relative = fs::path(path).relative_path();
    if (controllers.empty()) {
      add_cgroup_folders(mounts, relative, folders);
      add_cgroup_folders(mounts / "unified", relative, folders);  // where a hybrid layout mounts v2
    } else if (("," + controllers + ",").find("," + controller + ",") != std::string::npos) {
      add_cgroup_folders(mounts / controller, relative, folders);
      if (controllers != controller) add_cgroup_folders(mounts / controllers, relative, folders);
    }
  }
  return folders;
}

struct CgroupMemory {
  std::size_t limit;
  std::size_t used;  // without the page cache, which counts against the limit but can be reclaimed
};

std::vector<CgroupMemory> cgroup_memories(const fs::path& root) {
  constexpr std::size_t kUnlimited = std::size_t{1} << 62;  // v1 writes "unlimited" as nearly 2^63
  std::vector<CgroupMemory> memories;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    const fs::path stat = folder / "memory.stat";
    const auto add = [&](std::optional<std::size_t> limit, const char* used) {
      if (limit && *limit < kUnlimited) memories.push_back({*limit, read_figure(stat, used).value_or(0)});
    };
    add(read_figure(folder / "memory.max"), "anon");
    add(read_figure(folder / "memory.limit_in_bytes"), "total_rss");
    add(read_figure(stat, "hierarchical_memory_limit"), "total_rss");  // covers unmounted ancestors too
  }
  return memories;
}

void lower(std::optional<std::size_t>& least, std::size_t value) {
  least = std::min(least.value_or(value), value);
}

}  // namespace

std::optional<std::size_t> cgroup_cores(const fs::path& root) {
  std::optional<std::size_t> least;
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    std::int64_t quota = 0;  // no limit is "max" in v2, and -1 in v1
    std::int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) lower(least, ceil_div(quota, period));
  }
  return least;
}

std::optional<std::size_t> cgroup_total_memory(const fs::path& root) {
  std::optional<std::size_t> least;
  for (const CgroupMemory& memory : cgroup_memories(root)) lower(least, memory.limit);
  return least;
}

std::optional<std::size_t> cgroup_free_memory(const fs::path& root) {
  std::optional<std::size_t> least;
  for (const auto& [limit, used] : cgroup_memories(root)) lower(least, limit - std::min(limit, used));
  return least;
}

}  // namespace forerun
