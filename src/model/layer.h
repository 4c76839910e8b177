#pragma once

#include <memory>

#include "backend/arena.h"
#include "model/config.h"

// One decoder layer, for targets and drafters.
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

// What the layers of one model share in a pass.
struct LayerMemory {
  LayerMemory(Arena& arena, const Backend& backend, const ModelConfig& config, int max_rows, int max_length);

  std::vector<Matrix> rotations;  // for each of the config's ropes
  Matrix normed;
  Matrix projected;
  Matrix queries;
  Matrix attended;
  Matrix inner;
  AttentionSpace attention;
};

// A model's layers, loaded into one back end.
struct Layers {
  Backend* backend;
  ModelConfig config;  // with the back end's head stride
  std::vector<LayerWeights> weights;
  std::vector<DeviceSpan<float>> frequencies;  // for each of the config's ropes

  Layers(Backend& own, ModelConfig shape, Arena& vectors);

  KvCache make_cache(Arena& arena, int blocks) const;

  // Once for each batch, before its layers.
  void fill_rotations(const Batch& batch, const LayerMemory& memory) const;

  // Adds layer `index` to `stream`. Attention reads `input` if there is one, else the normed stream.
  void run(int index, Matrix stream, const Batch& batch, KvCache cache, const LayerMemory& memory,
           Matrix input = {}) const;
};

}  // namespace forerun
