// Mixtral: Mistral's attention, with a mixture of experts in place of every MLP.
#include "layers/moe.h"
#include "models/registry.h"

namespace forerun {
namespace {

struct MixtralLayer final : DecoderLayer {
  struct Config {
    NormConfig norm;
    GqaConfig attention;
    MoeConfig moe;
  };

  RmsNorm attention_norm;
  GqaAttention attention;
  RmsNorm moe_norm;
  Moe moe;

  MixtralLayer(const Builder& b, const Config& c)
      : attention_norm(b / "input_layernorm", c.norm),
        attention(b / "self_attn", c.attention),
        moe_norm(b / "post_attention_layernorm", c.norm),
        moe(b / "block_sparse_moe", c.moe) {}

  void attend(const Forward& f, Matrix residual) const override {
    attention(f, attention_norm.deferred(f, residual), add_to(residual));
  }

  void feed_forward(const Forward& f, Matrix residual) const override {
    moe(f, moe_norm.deferred(f, residual), add_to(residual));
  }
};

}  // namespace

DecoderSpec read_mixtral(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "rope_theta": 1e6, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2})");
  const DecoderConfig c = read_decoder_config(fields);
  const int window = fields.find("sliding_window") != nullptr ? fields.count("sliding_window") : 0;
  MixtralLayer::Config layer{.norm = c.norm,
                             .attention = read_gqa(fields, c, window),
                             .moe = {.routing = read_routing(fields, "num_local_experts"),
                                     .expert = {.hidden = c.hidden, .intermediate = c.intermediate},
                                     .names = {.gate = "w1", .up = "w3", .down = "w2"}}};
  layer.moe.routing.normalizes = true;
  return decoder_of<MixtralLayer>(c, std::vector(c.num_layers, layer));
}

}  // namespace forerun
