#pragma once

#include <deque>
#include <optional>
#include <unordered_set>

#include "schedule/lru_pool.h"

namespace forerun {

// The prefix cache's entries of one kind: an LruPool on the device, and one of host slots below it. It
// collects the moves between them, and the disk's jobs, for the next round.
//
// Like an operating system with dirty pages, it spills the entries that are next in line for eviction ahead
// of need. So a round seldom waits for a copy. A restored entry keeps its host copy, so it need not be
// spilled again.
class TieredPool {
 public:
  // It tries to keep `headroom` entries ready to be allocated without a spill.
  TieredPool(EntryKind kind, int capacity, const TierLimits& tiers, int headroom);

  int idle() const { return device_.idle(); }
  int free() const { return device_.free(); }
  bool is_on_device(const Prefix& prefix) const { return device_.has(prefix); }
  bool has(const Prefix& prefix) const { return device_.has(prefix) || host_.has(prefix); }

  // These act on the device's entries, as in LruPool.
  int allocate();
  int share(const Prefix& prefix) { return device_.share(prefix); }
  void release(int number, LruPool::Queue queue = LruPool::kGeneral) { device_.release(number, queue); }
  void clear_prefix(int number) { device_.clear_prefix(number); }
  void evict();
  bool set_prefix(int number, const Prefix& prefix) { return device_.set_prefix(number, prefix); }

  // Lets a cached entry go to the host when it leaves the device. Others are dropped.
  void keep(const Prefix& prefix);
  void save(const Prefix& prefix);  // writes a cached entry to the disk soon
  // The device fills this entry only at the start of the next round, so it cannot spill before the one after.
  void mark_unwritten(int number) { unwritten_.insert(number); }

  // Until the next take(), this keeps an entry in its host slot, if it has one. A staging slot is then
  // emptied if the entry `is_restored`.
  void hold_slot(const Prefix& prefix, bool is_restored);
  // Releases at the next take(), so that no restore in this round overwrites the entry.
  void release_later(int number);
  // Like share(), for an entry that is only in a held slot.
  int restore(const Prefix& prefix);

  bool is_loading(const Prefix& prefix) const { return loading_.contains(prefix); }
  std::optional<DiskJob> load(const Prefix& prefix);  // from the disk to a slot, if one is free
  void touch(const Prefix& prefix) { next_.disk.push_back({DiskJob::kTouch, kind_, prefix}); }
  void finish(const DiskJob& job);
  bool has_unsaved() const { return !unsaved_.empty(); }

  // Adds the collected moves to `transfers`, with up to `ahead` spills ahead of need.
  void take(int ahead, Transfers& transfers);

 private:
  struct State {
    bool is_kept = false;
    std::int64_t ticket = 0;  // of the last spill that reads it
  };

  void spill(LruPool::Entry entry, bool is_evicted);
  void start_writes();
  void release_slot(int slot, bool is_done) {
    host_.release(slot, LruPool::kGeneral, !(is_staging_ && is_done));
  }

  EntryKind kind_;
  bool is_staging_;
  int headroom_;
  LruPool device_;
  LruPool host_;
  std::vector<State> states_;               // by entry; empty without host slots
  std::vector<std::int64_t> slot_tickets_;  // by slot: the spill that fills it
  std::unordered_set<int> unwritten_;
  std::vector<std::pair<int, bool>> held_slots_;  // with hold_slot()'s `is_restored`
  std::vector<int> held_entries_;
  std::deque<Prefix> unsaved_;
  std::unordered_set<Prefix, PrefixHash> loading_;
  int writing_ = 0;
  Transfers next_{.ticket = 2};
};

}  // namespace forerun
