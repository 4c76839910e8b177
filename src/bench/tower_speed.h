#pragma once

#include "bench/bench.h"

namespace forerun {

// A built-in shape that is only the vision tower of Qwen3-VL-8B.
inline constexpr const char* kTowerShape = "qwen3-vl-8b-tower";

// Times that tower, with random weights, from a resized picture on the host to its rows on the device.
std::vector<WorkloadResult> measure_tower(Backend& backend, const BenchOptions& options);

}  // namespace forerun
