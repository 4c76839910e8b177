#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/operands.h"
#include "io/files.h"
#include "model/rope.h"

namespace forerun {

struct LayerConfig {
  int window = 0;  // 0 for full attention
  int rope = 0;    // in ModelConfig::ropes
};

// The shape of a decoder of the Llama kind.
struct ModelConfig {
  int vocabulary = 0;
  int hidden = 0;
  int inner = 0;
  Heads heads;  // the stride is the back end's to set
  std::vector<LayerConfig> layers;
  std::vector<Rope> ropes;
  int max_length = 0;
  float norm_epsilon = 0;
  bool tied_head = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;

  // Of the layers' matrices, and of one table the size of the head.
  std::int64_t layer_parameters() const;
  std::int64_t head_parameters() const { return std::int64_t{vocabulary} * hidden; }
  // What a step reads in bf16: of the weights, and of the KV for each token of context.
  double step_bytes() const { return 2.0 * static_cast<double>(layer_parameters() + head_parameters()); }
  double token_bytes() const { return 4.0 * heads.kv * heads.width * static_cast<double>(layers.size()); }
};

// The shape, for people.
std::string describe(const ModelConfig& config);

// `source` names the config.json in errors.
ModelConfig read_model_config(const Json& config, const std::string& source);

// The config with the fields of its text_config, if it has one, laid over its own.
Json text_config_of(const Json& config);

}  // namespace forerun
