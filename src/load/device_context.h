#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "comm/ranks.h"
#include "forerun/engine.h"
#include "models/model.h"

namespace forerun {

// The back end on which this process runs a model, and its place among the ranks.
struct DeviceContext {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Ranks> ranks;        // null without --tp, --dp, --cp, --dcp or --ep
  std::unique_ptr<Pipeline> pipeline;  // null without --pp
  int host_ranks = 1;                  // the ranks on this host

  Peers* world() const { return pipeline ? &pipeline->world() : ranks ? &ranks->world() : nullptr; }
};

std::unique_ptr<Backend> choose_backend(const EngineOptions& options, const Notify& notify, int gpu = 0);

bool wants_ranks(const ParallelOptions& options);
std::optional<Exchange> exchange_named(const std::string& name);  // nothing for "auto"

// Refuses a parallel layout that does not fit the MPI launch or the model. Only that check calls `spec`.
DeviceContext open_device(const EngineOptions& options, const std::function<DecoderSpec()>& spec,
                          const Notify& notify);

void check_exchange(const Ranks& ranks, const LayerStats& model, std::optional<Exchange> exchange);

// On every rank but 0: calls `work` with options that print nothing, and returns true.
bool work_as_follower(const EngineOptions& options, const std::function<void(const EngineOptions&)>& work);

}  // namespace forerun
