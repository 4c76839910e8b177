#pragma once

#include <array>
#include <list>
#include <unordered_map>
#include <vector>

#include "schedule/transfers.h"

namespace forerun {

// LRU pool of KV blocks, recurrent snapshots or host slots, keyed by prefix. An entry with a prefix keeps
// its contents while unused. Eviction takes the least recently used entry of the longer of two queues.
class LruPool {
 public:
  // Entries from decoding have their own queue, so a long output does not evict all of its prompt's entries.
  // kCooled is for cool().
  enum Queue { kGeneral, kDecoded, kCooled };

  struct Entry {
    Prefix prefix;
    int number;
  };

  explicit LruPool(int capacity) : capacity_(capacity) {}

  int capacity() const { return capacity_; }
  int ever_used() const { return fresh_; }  // the entries from this number on are untouched
  int idle() const { return warm() + static_cast<int>(idle_[kCooled].size()); }  // unused, but cached
  int warm() const { return static_cast<int>(idle_[kGeneral].size() + idle_[kDecoded].size()); }
  int free() const { return capacity_ - fresh_ + static_cast<int>(emptied_.size()) + idle(); }
  bool has(const Prefix& prefix) const { return by_prefix_.contains(prefix); }
  int number_of(const Prefix& prefix) const { return by_prefix_.at(prefix); }

  // allocate() and share() each add a reference, which release() drops.
  int allocate();
  int share(const Prefix& prefix);

  // Makes an entry findable by share(), unless another entry already has that prefix. Returns whether it did.
  bool set_prefix(int number, const Prefix& prefix);
  // Makes an entry private to its only user again.
  void clear_prefix(int number) { by_prefix_.erase(cached_.extract(number).mapped().prefix); }
  // `queue` is not kCooled. Without `keeps`, an entry that loses its last user is emptied.
  void release(int number, Queue queue = kGeneral, bool keeps = true);
  // Takes the next of the warm entries in line for eviction. It stays cached, and evict() takes such entries
  // first.
  Entry cool();
  // Empties one idle entry.
  Entry evict();

 private:
  struct Cached {
    Prefix prefix;
    int users;
    Queue queue;
    std::list<int>::iterator idle;
  };

  int capacity_;
  int fresh_ = 0;
  std::vector<int> emptied_;  // these are allocated before fresh ones
  std::unordered_map<Prefix, int, PrefixHash> by_prefix_;
  std::unordered_map<int, Cached> cached_;
  std::array<std::list<int>, 3> idle_;  // by queue, least recently used first
};

}  // namespace forerun
