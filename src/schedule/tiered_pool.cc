#include "schedule/tiered_pool.h"

#include <algorithm>
#include <utility>

namespace forerun {

TieredPool::TieredPool(EntryKind kind, int capacity, const TierLimits& tiers, int headroom)
    : kind_(kind),
      is_staging_(tiers.is_staging),
      headroom_(tiers.is_staging ? 0 : std::min(headroom, tiers.slots[kind] / 2)),
      device_(capacity),
      host_(tiers.slots[kind]),
      states_(host_.capacity() > 0 ? capacity : 0),
      slot_tickets_(host_.capacity()) {}

int TieredPool::allocate() {
  if (free() == idle()) evict();
  const int number = device_.allocate();
  if (!states_.empty()) next_.awaited = std::max(next_.awaited, std::exchange(states_[number], {}).ticket);
  return number;
}

void TieredPool::evict() { spill(device_.evict(), true); }

void TieredPool::spill(LruPool::Entry entry, bool is_evicted) {
  if (states_.empty() || !states_[entry.number].is_kept || unwritten_.contains(entry.number) ||
      host_.has(entry.prefix) || host_.free() == 0)
    return;
  const int slot = host_.allocate();
  host_.set_prefix(slot, entry.prefix);
  host_.release(slot);
  (is_evicted ? next_.evicted : next_.cooled).push_back({kind_, entry.number, slot});
  slot_tickets_[slot] = states_[entry.number].ticket = next_.ticket - (is_evicted ? 1 : 0);
}

void TieredPool::keep(const Prefix& prefix) {
  if (!states_.empty() && !is_staging_ && device_.has(prefix))
    states_[device_.number_of(prefix)].is_kept = true;
}

void TieredPool::save(const Prefix& prefix) {
  if (states_.empty()) return;
  if (device_.has(prefix)) states_[device_.number_of(prefix)].is_kept = true;
  unsaved_.push_back(prefix);
}

void TieredPool::hold_slot(const Prefix& prefix, bool is_restored) {
  if (host_.has(prefix)) held_slots_.emplace_back(host_.share(prefix), is_restored);
}

void TieredPool::release_later(int number) {
  states_.empty() ? release(number) : held_entries_.push_back(number);
}

int TieredPool::restore(const Prefix& prefix) {
  const int slot = host_.number_of(prefix);
  const int number = allocate();
  device_.set_prefix(number, prefix);
  keep(prefix);
  next_.restored.push_back({kind_, number, slot});
  next_.awaited = std::max(next_.awaited, slot_tickets_[slot]);
  return number;
}

std::optional<DiskJob> TieredPool::load(const Prefix& prefix) {
  if (host_.free() == 0) return std::nullopt;
  loading_.insert(prefix);
  return DiskJob{DiskJob::kLoad, kind_, prefix, host_.allocate()};
}

void TieredPool::finish(const DiskJob& job) {
  if (job.action == DiskJob::kLoad) {
    loading_.erase(job.prefix);
    if (job.has_succeeded) host_.set_prefix(job.slot, job.prefix);
    host_.release(job.slot);
  } else if (job.action == DiskJob::kWrite) {
    --writing_;
    release_slot(job.slot, true);
  } else if (!job.has_succeeded) {
    save(job.prefix);  // the folder has dropped it
  }
}

// Writes may hold half of the slots, so that a slow disk leaves room for loads and spills.
void TieredPool::start_writes() {
  for (; !unsaved_.empty() && 2 * writing_ < host_.capacity(); unsaved_.pop_front()) {
    const Prefix& prefix = unsaved_.front();
    if (!host_.has(prefix) && device_.has(prefix)) {
      const int number = device_.number_of(prefix);
      if (host_.free() == 0 || unwritten_.contains(number)) return;
      states_[number].is_kept = true;
      spill({prefix, number}, false);
    }
    if (!host_.has(prefix)) continue;
    if (is_staging_ && device_.has(prefix)) states_[device_.number_of(prefix)].is_kept = false;
    next_.disk.push_back({DiskJob::kWrite, kind_, prefix, host_.share(prefix)});
    ++writing_;
  }
}

void TieredPool::take(int ahead, Transfers& transfers) {
  if (states_.empty()) return unwritten_.clear();
  start_writes();
  for (; ahead > 0 && device_.warm() > 0 && free() - device_.warm() < headroom_; --ahead)
    spill(device_.cool(), false);
  for (const auto& [slot, is_restored] : std::exchange(held_slots_, {})) release_slot(slot, is_restored);
  for (const int number : std::exchange(held_entries_, {})) device_.release(number);
  unwritten_.clear();

  const Transfers own = std::exchange(next_, {.ticket = next_.ticket + 2});
  for (const auto moves : {&Transfers::evicted, &Transfers::cooled, &Transfers::restored})
    std::ranges::copy(own.*moves, std::back_inserter(transfers.*moves));
  std::ranges::copy(own.disk, std::back_inserter(transfers.disk));
  transfers.ticket = own.ticket;
  transfers.awaited = std::max(transfers.awaited, own.awaited);
  // Slots take memory, so none are made until the device's pool is nearly full.
  const int coming =
      std::min({device_.ever_used() + 2 * headroom_ - device_.capacity(), device_.ever_used(), headroom_});
  transfers.reserved[kind_] = std::min(host_.ever_used() + std::max(coming, 0), host_.capacity());
}

}  // namespace forerun
