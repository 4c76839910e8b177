#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace forerun {

// The tightest limits among this process's cgroups (v1, v2 or both) and their ancestors, or nullopt if none
// is set. `root` is the folder that holds proc/ and sys/.
std::optional<std::size_t> cgroup_cores(const std::filesystem::path& root = "/");
std::optional<std::size_t> cgroup_total_memory(const std::filesystem::path& root = "/");
std::optional<std::size_t> cgroup_free_memory(const std::filesystem::path& root = "/");

}  // namespace forerun
