#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

namespace forerun {

// Chooses which of one matmul's experts a GPU caches: the most frequently used of the recent rounds (LFU).
class ExpertCache {
 public:
  explicit ExpertCache(int experts) : uses_(experts), slots_(experts, -1) {}

  void resize(int slots);                                   // fills them with the most used experts
  int slot_of(int expert) const { return slots_[expert]; }  // -1 if it is not cached
  void count_use(int expert) { uses_[expert].fetch_add(1, std::memory_order_relaxed); }  // from any thread
  void end_round();

  // Gives the least used expert's slot to the most used one that has none. A copy costs as much as several
  // misses, so this does nothing unless their counts differ by more than chance.
  struct Swap {
    int evicted;
    int admitted;
  };
  std::optional<Swap> swap();

 private:
  std::vector<std::atomic<std::uint32_t>> uses_;
  std::vector<int> slots_;
  std::uint32_t rounds_ = 0;
};

}  // namespace forerun
