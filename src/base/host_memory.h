#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

namespace forerun {

// Owns bytes on the host or on a device.
using Memory = std::unique_ptr<void, std::function<void(void*)>>;

enum class Pages {
  kSmall,  // for tables that fill slowly: a page costs nothing until it is written
  kHuge,   // for what is streamed whole
};

// Zeroed and aligned to a page.
Memory allocate_host(std::size_t bytes, Pages pages);

// What this process can still take, within the machine's, its cgroup's and its own limits.
std::size_t free_host_memory();
// The machine's memory, or its cgroup's limit if that is less.
std::size_t total_host_memory();

// "724 MB", "16.4 GB".
std::string format_bytes(double bytes);

}  // namespace forerun
