#include "base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "base/host_device.h"
#include "base/status_file.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;

// From the top of the hierarchy down to this process's cgroup.
std::vector<fs::path> cgroup_folders(const fs::path& root) {
  std::vector<fs::path> folders{root / "sys/fs/cgroup"};
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const fs::path& name : fs::path(line.substr(4))) folders.push_back(folders.back() / name);
  }
  return folders;
}

void lower(std::optional<std::size_t>& least, std::size_t value) {
  least = std::min(least.value_or(value), value);
}

}  // namespace

std::optional<std::size_t> cgroup_cores(const fs::path& root) {
  std::optional<std::size_t> least;
  for (const fs::path& folder : cgroup_folders(root)) {
    std::size_t quota = 0;
    std::size_t period = 0;
    if (std::ifstream(folder / "cpu.max") >> quota >> period) lower(least, ceil_div(quota, period));
  }
  return least;
}

// The page cache counts against a limit too, but gives way.
std::optional<std::size_t> cgroup_free_memory(const fs::path& root) {
  std::optional<std::size_t> least;
  for (const fs::path& folder : cgroup_folders(root)) {
    if (const auto limit = read_figure(folder / "memory.max"))
      lower(least, *limit - std::min(*limit, read_figure(folder / "memory.stat", "anon").value_or(0)));
  }
  return least;
}

}  // namespace forerun
