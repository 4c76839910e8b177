#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "comm/ranks.h"
#include "forerun/engine.h"
#include "models/model.h"
#include "schedule/plan.h"

namespace forerun {

// Where this process runs a model.
struct DeviceContext {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Ranks> ranks;  // null unless the options ask for them
};

std::unique_ptr<Backend> choose_backend(const EngineOptions& options, const Notify& notify, int gpu = 0);

bool wants_ranks(const ParallelOptions& options);
std::optional<Exchange> exchange_named(const std::string& name);  // nothing for "auto"

// Refuses a layout that the launch or the model does not allow. `config` is called only for ranks.
DeviceContext open_device(const EngineOptions& options, const std::function<ModelConfig()>& config,
                          const Notify& notify);

void check_exchange(const Ranks& ranks, const ModelConfig& config, std::optional<Exchange> exchange);
// Ranks compute some things each for itself, and rely on getting the same bits.
void check_agreement(const Model& model, const std::string& about, const Limits& limits);

// If this process is one of the other ranks: calls `work` with options that print nothing, and returns true.
bool work_as_follower(const EngineOptions& options, const std::function<void(const EngineOptions&)>& work);

}  // namespace forerun
