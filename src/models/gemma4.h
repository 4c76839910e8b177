#pragma once

#include "layers/moe.h"
#include "models/config_fields.h"

// Gemma 4's layers, shared with its assistant drafters.
namespace forerun {

struct Gemma4LayerConfig {
  NormConfig norm;
  GqaConfig attention;
  int kv_from = -1;  // the earlier layer whose KV it reads, if it has none of its own
  MlpConfig mlp;
  std::optional<MoeConfig> moe;  // beside the MLP
};

struct Gemma4Config : DecoderConfig {
  std::vector<Gemma4LayerConfig> layers;
  bool lacks_kv = false;  // true for an assistant, whose layers read the target's KV
  // Per-layer embeddings: their width, 0 for none, and the rows of their table.
  int input_width = 0;
  int input_vocabulary = 0;
};

Gemma4Config read_gemma4_config(const ConfigFields& given);
DecoderLayers make_gemma4_layers(const Builder& b, const Gemma4Config& config);

}  // namespace forerun
