#pragma once

#include <memory>
#include <vector>

#include "backend/arena.h"
#include "model/config.h"
#include "model/tensors.h"

namespace forerun {

struct LayerWeights {
  Norm attention_norm;
  std::unique_ptr<Weight> qkv;
  Norm query_norm;
  Norm key_norm;
  std::unique_ptr<Weight> output;
  Norm mlp_norm;
  std::unique_ptr<Weight> gate_up;
  std::unique_ptr<Weight> down;
};

struct Weights {
  Arena vectors;
  std::shared_ptr<Weight> embedding;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  std::shared_ptr<Weight> head;
  std::vector<DeviceSpan<float>> frequencies;  // for each of the config's ropes
};

// Checks every tensor's name and shape, and the memory, before it packs any.
Weights load_weights(Backend& backend, const ModelConfig& config, Tensors& tensors, const Notify& notify);

}  // namespace forerun
