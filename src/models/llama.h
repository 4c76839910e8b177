#pragma once

#include "models/config_fields.h"
#include "models/pre_norm_layer.h"

namespace forerun {

// Mistral, Qwen2, Qwen3 and most drafters have this layer too.
using LlamaLayer = PreNormLayer<GqaAttention>;
using LlamaLayerConfig = LlamaLayer::Config;

struct LlamaConfig : DecoderConfig {
  std::vector<LlamaLayerConfig> layers;

  // Adds a layer with the config's norms and MLP.
  void add_layer(GqaConfig attention) {
    layers.push_back({norm, std::move(attention), {hidden, intermediate}});
  }
};

DecoderSpec llama_decoder(const LlamaConfig& config);

// Drafters' configs describe layers of one of these two families.
LlamaConfig read_llama_config(const ConfigFields& given);
LlamaConfig read_qwen3_config(const ConfigFields& given);

// Whether a layer of one of Qwen's MoE families has an MLP in place of the experts.
bool is_dense_qwen_layer(const Fields& fields, int layer);

}  // namespace forerun
