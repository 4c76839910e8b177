#pragma once

#include "forerun/engine.h"
#include "models/model.h"

// Interprets --quant, --draft-quant and --kv-cache-dtype.
namespace forerun {

void check_formats(const EngineOptions& options);

ModelOptions target_options(const EngineOptions& options, const Backend& backend, Ranks* ranks);
Precision drafter_precision(const EngineOptions& options, const Backend& backend);
Precision self_precision(const EngineOptions& options, const Backend& backend);  // for --draft self

}  // namespace forerun
