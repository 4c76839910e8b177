#pragma once

#include <optional>
#include <span>
#include <string>

#include "forerun/engine.h"
#include "models/model.h"

// Chooses which weights stay in host memory when a model is too large for the GPU: first the experts, a layer
// at a time, and then whole layers.
namespace forerun {

// One weight's bytes in each place.
struct WeightSizes {
  WeightKind kind;
  int layer;
  double device;
  double host;     // also on the device, with Placement::kDeviceAsHost
  double staging;  // of the GPU, to stream it; 0 if only the CPU can multiply it there

  Placement placement(const HostLayers& layers) const;
};

// The bytes that the weights may take. Rounds need other memory on the GPU once any weight has left it.
struct WeightRoom {
  double all_on_gpu;
  double with_least_kv;
  double with_ample_kv;
  double host;
};

// `experts` and `whole` fix those fields of the result. Throws an Error that says what would fit.
HostLayers choose_host_layers(std::span<const WeightSizes> weights, const WeightRoom& room,
                              std::optional<int> experts, std::optional<int> whole);

// A ModelOptions::place.
HostLayers place_weights(const Model& model, std::span<PendingWeight> weights, const EngineOptions& options);

// For a model with host layers: says what is where, and which flags give that placement again.
std::string describe_placement(const Model& model);

// What the placement adds to the settings that decide a model's bits.
std::string placement_arithmetic(const Model& model);

}  // namespace forerun
