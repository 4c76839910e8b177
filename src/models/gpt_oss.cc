// gpt-oss: GQA with attention sinks, a sliding window in every other layer, and MoE with biases and a clamped
// SwiGLU.
#include "models/pre_norm_layer.h"
#include "models/registry.h"

namespace forerun {

using GptOssLayer = PreNormLayer<GqaAttention>;

DecoderSpec read_gpt_oss(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 131072, "head_dim": 64,
      "attention_bias": true, "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4,
      "swiglu_limit": 7, "rms_norm_eps": 1e-5, "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn",
      "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})");
  const DecoderConfig c = read_decoder_config(fields);
  const Gate gate{
      .linear = 1.702F, .limit = static_cast<float>(fields.positive("swiglu_limit")), .offset = 1};
  MoeConfig moe{.routing = read_routing(fields, "num_local_experts"),
                .expert = {.hidden = c.hidden, .intermediate = c.intermediate, .gate = gate, .bias = true},
                .names = {.router = "router"}};
  moe.routing.normalizes = true;

  std::vector<GptOssLayer::Config> layers;
  for (const bool slides : read_layer_types(fields, c.num_layers, "sliding_attention", 2)) {
    GqaConfig attention = read_gqa(fields, c, slides ? fields.count("sliding_window") : 0);
    read_attention_bias(fields, attention);
    attention.has_sinks = true;
    layers.push_back({.norm = c.norm, .attention = attention, .moe = moe});
  }
  DecoderSpec spec = decoder_of<GptOssLayer>(c, layers);
  // The config derived from a GGUF file sets this flag, since GGUF stores the experts in the usual layout.
  if (!fields.flag("has_plain_experts").value_or(false)) spec.view_tensors = view_gpt_oss_experts;
  return spec;
}

}  // namespace forerun
