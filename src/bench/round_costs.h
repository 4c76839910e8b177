#pragma once

#include "bench/bench.h"
#include "models/model.h"

namespace forerun {

// Each repeat measures the device's peak FLOP/s and bandwidth, a prefill, and whole rounds of each tree size.
RoundCosts measure_round_costs(const Model& model, const BenchOptions& options);

}  // namespace forerun
