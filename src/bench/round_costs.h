#pragma once

#include "bench/bench.h"
#include "models/model.h"

namespace forerun {

// Times the ceilings, a prefill and whole rounds of each size, one after the other in every repeat.
RoundCosts measure_round_costs(const Model& model, const BenchOptions& options);

}  // namespace forerun
