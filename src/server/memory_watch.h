#pragma once

#include <cstddef>

#include "forerun/request.h"

namespace forerun::server {

// The memory that an update holds until its reply is written.
std::size_t bytes_of(const Update& update);

// Detects a shortage of memory, so that the largest request can be failed at a safe point.
//
// A std::bad_alloc may hit any thread in the middle of anything, and a JSON tree even allocates while it is
// destroyed. So the watch keeps a reserve: when `new` fails, it frees a block of that and retries. Under a
// cgroup no allocation fails, so it also polls the free memory as answers grow. At most one per process.
class MemoryWatch {
 public:
  // Smaller requests are never the cause of a shortage.
  static constexpr std::size_t kLargeRequestBytes = 8 << 20;

  MemoryWatch();
  ~MemoryWatch();
  MemoryWatch(const MemoryWatch&) = delete;
  MemoryWatch& operator=(const MemoryWatch&) = delete;

  // Call it after each round, with the answers' growth in bytes. It is true once for each shortage.
  bool is_short(std::size_t new_bytes);

 private:
  std::size_t unchecked_bytes_ = 0;
};

}  // namespace forerun::server
