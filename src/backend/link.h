#pragma once

#include <cstddef>
#include <span>

namespace forerun {

struct Extent {
  std::size_t offset;
  std::size_t bytes;
};

// Moves memory between the ranks of a group, which all make the same calls. It never adds, so no library's
// order of sums reaches a result.
class Link {
 public:
  virtual ~Link() = default;

  // `all` gets each rank's bytes, in the order of the ranks.
  virtual void all_gather(const void* own, void* all, std::size_t bytes) = 0;
  // With an extent of `from` for each rank, and one of `to` from each.
  virtual void all_to_all(const void* from, std::span<const Extent> sent, void* to,
                          std::span<const Extent> received) = 0;
};

}  // namespace forerun
