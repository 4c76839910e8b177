#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <unordered_map>
#include <vector>

namespace forerun {

// LRU pool of KV blocks or recurrent snapshots, keyed by prefix id. An entry with a prefix keeps
// its contents while unused. Eviction takes the least recently used entry of the longer of two queues.
class LruPool {
 public:
  // Entries from decoding have their own queue, so a long output does not evict all of its prompt's entries.
  enum Queue { kGeneral, kDecoded };

  explicit LruPool(int capacity) : capacity_(capacity) {}

  int idle() const { return static_cast<int>(idle_[0].size() + idle_[1].size()); }  // unused, but cached
  int free() const { return capacity_ - fresh_ + static_cast<int>(emptied_.size()) + idle(); }
  bool has(std::int64_t prefix) const { return by_prefix_.contains(prefix); }

  // allocate() and share() each add a reference, which release() drops.
  int allocate();
  int share(std::int64_t prefix);

  // Makes an entry findable by share(), unless another entry already has that prefix.
  void set_prefix(int number, std::int64_t prefix);
  // Makes an entry private to its only user again.
  void clear_prefix(int number) { by_prefix_.erase(cached_.extract(number).mapped().prefix); }
  void release(int number, Queue queue = kGeneral);
  // Empties one idle entry, and returns its prefix.
  std::int64_t evict();

 private:
  struct Cached {
    std::int64_t prefix;
    int users;
    Queue queue;
    std::list<int>::iterator idle;
  };

  int capacity_;
  int fresh_ = 0;             // entries from here on were never used, so their memory is untouched
  std::vector<int> emptied_;  // these are allocated before fresh ones
  std::unordered_map<std::int64_t, int> by_prefix_;
  std::unordered_map<int, Cached> cached_;
  std::array<std::list<int>, 2> idle_;  // least recently used first
};

}  // namespace forerun
