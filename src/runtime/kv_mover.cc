#include "runtime/kv_mover.h"

namespace forerun {

KvMover::KvMover(Backend& backend, const OffloadLayout& layout, const KvFolder* folder)
    : offloader_(backend.offloader(layout)) {
  if (folder != nullptr) disk_.emplace(*folder);
}

void KvMover::spill(const Transfers& transfers) {
  for (const EntryKind kind : kEntryKinds) offloader_->reserve(kind, transfers.reserved[kind]);
  while (!running_.empty() && running_.begin()->second->is_done()) running_.erase(running_.begin());
  if (!transfers.evicted.empty()) running_[transfers.ticket - 1] = offloader_->spill(transfers.evicted);
  if (!transfers.cooled.empty() || !transfers.disk.empty())
    running_[transfers.ticket] = offloader_->spill(transfers.cooled);
  if (const auto later = running_.upper_bound(transfers.awaited); later != running_.begin())
    std::prev(later)->second->hold_later_ops();
  if (!disk_ || transfers.disk.empty()) return;
  std::vector<DiskWorker::Task> tasks;
  for (const DiskJob& job : transfers.disk) {
    offloader_->reserve(job.kind, job.slot + 1);
    tasks.push_back(
        {job, [this, job] { return offloader_->slot(job.kind, job.slot); }, running_[transfers.ticket]});
  }
  disk_->add(tasks);
}

}  // namespace forerun
