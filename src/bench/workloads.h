#pragma once

#include "bench/bench.h"
#include "models/model.h"

namespace forerun {

// `forerun bench --workloads`: times whole requests of random tokens through the scheduler, without drafts or
// the prefix cache. These are the cases in which serving engines are usually compared. On a GPU, it then
// times the prefix cache's host tier.
std::vector<WorkloadResult> run_workloads(const Model& model, const BenchOptions& options);

}  // namespace forerun
