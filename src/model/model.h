#pragma once

#include <vector>

#include "backend/arena.h"
#include "model/config.h"
#include "model/weights.h"

namespace forerun {

// The memory of a forward pass.
struct Activations {
  std::vector<Matrix> rotations;  // for each of the config's ropes
  Matrix stream;                  // the residual stream
  Matrix normed;
  Matrix projected;
  Matrix queries;
  Matrix attended;
  Matrix inner;
  Matrix logits;
  AttentionSpace attention;
};

// A decoder of the Llama kind, loaded into one back end.
class Model {
 public:
  Model(Backend& backend, ModelConfig config, Tensors& tensors, const Notify& notify);

  Backend& backend() const { return *backend_; }
  const ModelConfig& config() const { return config_; }

  Activations make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length) const;
  KvCache make_cache(Arena& arena, int blocks) const;

  // Stores the rows' keys and values, and returns a row of logits for each of batch.logit_rows.
  Matrix forward(const Batch& batch, KvCache cache, const Activations& memory) const;

 private:
  Backend* backend_;
  ModelConfig config_;
  Weights weights_;
};

}  // namespace forerun
