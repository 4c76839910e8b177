#pragma once

#include <map>
#include <optional>

#include "backend/backend.h"
#include "runtime/disk_worker.h"

namespace forerun {

// Carries out the scheduler's Transfers between the prefix cache's tiers.
class KvMover {
 public:
  // `folder` may be null.
  KvMover(Backend& backend, const OffloadLayout& layout, const KvFolder* folder);

  // Starts the spills and the disk's jobs, and holds later ops until the awaited spills are done.
  void spill(const Transfers& transfers);
  void restore(const Transfers& transfers) { offloader_->restore(transfers.restored); }

  DiskWorker* disk() { return disk_ ? &*disk_ : nullptr; }

 private:
  std::unique_ptr<Offloader> offloader_;
  std::map<std::int64_t, std::shared_ptr<const Spill>> running_;  // by ticket
  std::optional<DiskWorker> disk_;
};

}  // namespace forerun
