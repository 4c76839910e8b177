// Granite: GQA and an MLP or MoE, with constant multipliers on the embedding, the attention scores, both
// residual branches and the logits. The hybrid Granite 4 adds a shared MLP, and may have Mamba-2 in place of
// attention, no RoPE, or no experts.
#include <nlohmann/json.hpp>

#include "layers/moe.h"
#include "models/registry.h"

namespace forerun {
namespace {

struct GraniteLayer final : DecoderLayer {
  struct Config {
    NormConfig norm;
    GqaConfig attention;
    std::optional<Mamba2Config> mamba;  // in place of the attention
    std::optional<MoeConfig> moe;       // its routing scale is the residual multiplier
    std::optional<MlpConfig> shared;    // beside the experts, or alone
    const char* shared_name = "shared_mlp";
    float residual_multiplier = 1;
  };

  RmsNorm mixer_norm;
  std::unique_ptr<Sublayer> mixer;
  RmsNorm mlp_norm;
  std::unique_ptr<Moe> moe;
  std::unique_ptr<Mlp> shared;
  float residual_multiplier;
  Scratch<Matrix> branch;

  GraniteLayer(const Builder& b, const Config& c)
      : mixer_norm(b / "input_layernorm", c.norm),
        mixer(c.mamba ? std::unique_ptr<Sublayer>(std::make_unique<Mamba2>(b / "mamba", *c.mamba))
                      : std::make_unique<GqaAttention>(b / "self_attn", c.attention)),
        mlp_norm(b / "post_attention_layernorm", c.norm),
        moe(c.moe ? std::make_unique<Moe>(b / "block_sparse_moe", *c.moe) : nullptr),
        shared(c.shared ? std::make_unique<Mlp>(b / c.shared_name, *c.shared) : nullptr),
        residual_multiplier(c.residual_multiplier),
        branch(b.f32("branch", c.norm.size)) {}

  void attend(const Forward& f, Matrix residual) const override {
    add_scaled(f, *mixer, mixer_norm.deferred(f, residual), residual);
  }

  void feed_forward(const Forward& f, Matrix residual) const override {
    const LinearInput normed = mlp_norm.deferred(f, residual);
    if (moe) (*moe)(f, normed, add_to(residual));
    if (shared) add_scaled(f, *shared, moe ? normed.values : normed, residual);
  }

  void add_scaled(const Forward& f, const Sublayer& sublayer, const LinearInput& in, Matrix residual) const {
    if (residual_multiplier == 1) return sublayer(f, in, add_to(residual));
    sublayer(f, in, store_in(f[branch].first(residual.rows)));
    f.enqueue(ScaleAddOp{f[branch], residual_multiplier, residual, 1});
  }
};

float read_multiplier(const Fields& fields, const char* key) {
  return static_cast<float>(fields.positive(key, 1));
}

DecoderConfig read_granite_decoder(const ConfigFields& fields) {
  DecoderConfig c = read_decoder_config(fields);
  c.embedding_scale = read_multiplier(fields, "embedding_multiplier");
  c.logit_scale = 1 / read_multiplier(fields, "logits_scaling");
  return c;
}

GraniteLayer::Config read_granite_layer(const Fields& fields, const DecoderConfig& c, bool has_experts) {
  GraniteLayer::Config layer{.norm = c.norm,
                             .attention = read_gqa(fields, c),
                             .residual_multiplier = read_multiplier(fields, "residual_multiplier")};
  read_attention_bias(fields, layer.attention);
  layer.attention.rope.scale_scores(read_multiplier(fields, "attention_multiplier"),
                                    layer.attention.heads.head_dim);
  if (!has_experts) return layer;
  layer.moe = {.routing = read_routing(fields, "num_local_experts"),
               .expert = {c.hidden, c.intermediate},
               .names = {.router = "router.layer",
                         .experts = "",
                         .stacked_gate_up = "input_linear.weight",
                         .stacked_down = "output_linear.weight",
                         .always_stacked = true}};
  layer.moe->routing.normalizes = true;
  layer.moe->routing.scale = layer.residual_multiplier;
  return layer;
}

Mamba2Config read_granite_mamba(const Fields& fields, const DecoderConfig& c) {
  const int heads = read_size(fields, "mamba_n_heads", kMaxHeads);
  const int width = read_size(fields, "mamba_expand", 16, 2) * c.hidden;
  if (width % heads != 0 || width / heads > kMaxDeltaValueDim)
    fields.refuse("mamba_n_heads",
                  fmt::format("a divisor of mamba_expand * hidden_size that gives heads of at most {}",
                              kMaxDeltaValueDim));
  return read_mamba2(fields, c,
                     {"mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_conv_bias",
                      "mamba_proj_bias"},
                     width / heads);
}

constexpr const char* kGraniteDefaults =
    R"({"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2})";

}  // namespace

DecoderSpec read_granite(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(kGraniteDefaults);
  const DecoderConfig c = read_granite_decoder(fields);
  GraniteLayer::Config layer = read_granite_layer(fields, c, false);
  layer.shared = {
      .hidden = c.hidden, .intermediate = c.intermediate, .bias = fields.flag("mlp_bias").value_or(false)};
  layer.shared_name = "mlp";
  return decoder_of<GraniteLayer>(c, std::vector(c.num_layers, layer));
}

DecoderSpec read_granite_moe(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(kGraniteDefaults);
  const DecoderConfig c = read_granite_decoder(fields);
  return decoder_of<GraniteLayer>(c, std::vector(c.num_layers, read_granite_layer(fields, c, true)));
}

DecoderSpec read_granite_moe_hybrid(const ConfigFields& given) {
  const ConfigFields fields =
      given.with_defaults(kGraniteDefaults).with_defaults(R"({"mamba_n_heads": 128, "mamba_n_groups": 1})");
  const DecoderConfig c = read_granite_decoder(fields);
  GraniteLayer::Config layer = read_granite_layer(fields, c, fields.integer("num_local_experts") != 0);
  if (fields.text("position_embedding_type") != "rope") layer.attention.rope.disable();
  layer.shared = {.hidden = c.hidden,
                  .intermediate = read_size(fields, "shared_intermediate_size", kMaxWidth, 1024),
                  .names = {"input_linear", "input_linear", "output_linear"}};
  const std::vector<std::string> types = read_layer_list(
      fields, "layer_types", c.num_layers, {"mamba", "linear_attention", "attention", "full_attention"});
  std::vector layers(c.num_layers, layer);
  for (int i = 0; i < c.num_layers; ++i) {
    if (types.empty() || types[i] == "mamba" || types[i] == "linear_attention")
      layers[i].mamba = read_granite_mamba(fields, c);
  }
  return decoder_of<GraniteLayer>(c, layers);
}

}  // namespace forerun
