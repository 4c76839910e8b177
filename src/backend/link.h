#pragma once

#include <cstddef>
#include <span>

namespace forerun {

struct Extent {
  std::size_t offset;
  std::size_t bytes;
};

// The transport of collectives between the ranks of a group, which all make the same calls. It only moves
// bytes and never reduces, so no library's order of sums reaches a result.
class Link {
 public:
  virtual ~Link() = default;

  // `all` gets each rank's bytes, in the order of the ranks.
  virtual void all_gather(const void* own, void* all, std::size_t bytes) = 0;
  // Rank i gets the extent sent[i] of `from`, and its bytes arrive at received[i] in `to`.
  virtual void all_to_all(const void* from, std::span<const Extent> sent, void* to,
                          std::span<const Extent> received) = 0;
};

}  // namespace forerun
