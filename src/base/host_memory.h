#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

namespace forerun {

constexpr double kGib = 1 << 30;

// Owns bytes on the host or on a device.
using Memory = std::unique_ptr<void, std::function<void(void*)>>;

enum class Pages {
  kSmall,  // for tables that fill slowly: a page costs nothing until it is written
  kHuge,   // for data that is read from end to end, such as weights
};

// The memory is zeroed and page-aligned.
Memory allocate_host(std::size_t bytes, Pages pages);

// The bytes that this process can still allocate, given the machine's memory, its cgroup and its rlimits.
std::size_t free_host_memory();
// The machine's memory, or its cgroup's limit if that is less.
std::size_t total_host_memory();

// Formats a size as "724 MB" or "16.4 GB".
std::string format_bytes(double bytes);

}  // namespace forerun
