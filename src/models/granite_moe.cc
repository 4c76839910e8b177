// Granite MoE: GQA and MoE layers, with constant multipliers on the embedding, the attention scores, both
// residual branches and the logits.
#include <cmath>

#include "layers/moe.h"
#include "models/registry.h"

namespace forerun {
namespace {

struct GraniteMoeLayer final : DecoderLayer {
  struct Config {
    NormConfig norm;
    GqaConfig attention;
    MoeConfig moe;  // its routing scale is the residual multiplier
  };

  RmsNorm attention_norm;
  GqaAttention attention;
  RmsNorm moe_norm;
  Moe moe;
  float residual_multiplier;
  Scratch<Matrix> branch;

  GraniteMoeLayer(const Builder& b, const Config& c)
      : attention_norm(b / "input_layernorm", c.norm),
        attention(b / "self_attn", c.attention),
        moe_norm(b / "post_attention_layernorm", c.norm),
        moe(b / "block_sparse_moe", c.moe),
        residual_multiplier(c.moe.routing.scale),
        branch(b.f32("branch", c.norm.size)) {}

  void attend(const Forward& f, Matrix residual) const override {
    if (residual_multiplier == 1) {
      attention(f, attention_norm.deferred(f, residual), add_to(residual));
    } else {
      attention(f, attention_norm.deferred(f, residual), store_in(f[branch].first(residual.rows)));
      f.enqueue(ScaleAddOp{f[branch], residual_multiplier, residual, 1});
    }
  }

  void feed_forward(const Forward& f, Matrix residual) const override {
    moe(f, moe_norm.deferred(f, residual), add_to(residual));
  }
};

}  // namespace

DecoderSpec read_granite_moe(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(
      R"({"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2})");
  const auto multiplier = [&](const char* key) { return static_cast<float>(fields.positive(key, 1)); };
  DecoderConfig c = read_decoder_config(fields);
  c.embedding_scale = multiplier("embedding_multiplier");
  c.logit_scale = 1 / multiplier("logits_scaling");

  GqaConfig attention = read_gqa(fields, c);
  read_attention_bias(fields, attention);
  // The multiplier takes the place of 1 / sqrt(head_dim). RoPE's magnitude scales both queries and keys.
  attention.rope.magnitude *=
      std::sqrt(multiplier("attention_multiplier") * std::sqrt(static_cast<float>(attention.heads.head_dim)));

  MoeConfig moe{.routing = read_routing(fields, "num_local_experts"),
                .expert = {c.hidden, c.intermediate},
                .names = {.router = "router.layer",
                          .experts = "",
                          .stacked_gate_up = "input_linear.weight",
                          .stacked_down = "output_linear.weight",
                          .always_stacked = true}};
  moe.routing.normalizes = true;
  moe.routing.scale = multiplier("residual_multiplier");
  return decoder_of<GraniteMoeLayer>(
      c, std::vector<GraniteMoeLayer::Config>(c.num_layers, {c.norm, attention, moe}));
}

}  // namespace forerun
