#pragma once

#include <memory>

#include "draft/draft_model.h"
#include "forerun/engine.h"
#include "load/loaded_model.h"
#include "runtime/kv_folder.h"
#include "schedule/plan.h"

// Sets up the prefix cache's tiers below the device.
namespace forerun {

struct HostTier {
  TierLimits limits;
  double bytes = 0;  // if all slots are used
};

// Divides --kv-host-gib among the kinds of entry. `neural` may be null.
HostTier choose_host_tier(const Model& model, const DraftModel* neural, const EngineOptions& options,
                          const Limits& limits);

// Tells this build and the files that `options` name from all others, by their sizes, inodes and times. Call
// it before the weights are read.
std::string identify_files(const EngineOptions& options);

// Opens --kv-dir. `files` comes from identify_files().
std::unique_ptr<KvFolder> open_kv_folder(const LoadedModel& loaded, const EngineOptions& options,
                                         const std::string& files);

}  // namespace forerun
