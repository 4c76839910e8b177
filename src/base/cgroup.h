#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace forerun {

// The least that this process's cgroups (v1, v2 or both) and their ancestors allow; nothing if none sets a
// limit. `root` holds proc/ and sys/.
std::optional<std::size_t> cgroup_cores(const std::filesystem::path& root = "/");
std::optional<std::size_t> cgroup_total_memory(const std::filesystem::path& root = "/");
std::optional<std::size_t> cgroup_free_memory(const std::filesystem::path& root = "/");

}  // namespace forerun
