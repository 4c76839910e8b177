#pragma once

#include "forerun/engine.h"
#include "models/model.h"

// The options that say how weights and the KV cache are kept.
namespace forerun {

void check_formats(const EngineOptions& options);

ModelOptions target_options(const EngineOptions& options, const Backend& backend, Ranks* ranks = nullptr);
Precision drafter_precision(const EngineOptions& options, const Backend& backend);
Precision self_precision(const EngineOptions& options, const Backend& backend);

}  // namespace forerun
