#pragma once

#include "layers/moe.h"
#include "models/config_fields.h"

// Llama's layer, which Mistral, Qwen2, Qwen3 and most drafters also have.
namespace forerun {

struct LlamaLayerConfig {
  NormConfig norm;
  GqaConfig attention;
  MlpConfig mlp;
};

struct LlamaLayer final : DecoderLayer {
  RmsNorm attention_norm;
  GqaAttention attention;
  RmsNorm mlp_norm;
  Mlp mlp;

  LlamaLayer(const Builder& b, const LlamaLayerConfig& c)
      : attention_norm(b / "input_layernorm", c.norm),
        attention(b / "self_attn", c.attention),
        mlp_norm(b / "post_attention_layernorm", c.norm),
        mlp(b / "mlp", c.mlp) {}

  void forward(const Forward& f, Matrix residual) const override {
    attention(f, attention_norm(f, residual), add_to(residual));
    mlp(f, mlp_norm(f, residual), add_to(residual));
  }

  void store_kv(const Forward& f, Matrix residual) const override {
    attention.store_kv(f, attention_norm(f, residual));
  }
};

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

}  // namespace forerun
