// LFM2: a gated short convolution in most layers, and GQA in the others. LFM2-MoE has experts after its first
// layers.
#include <nlohmann/json.hpp>

#include "layers/short_conv.h"
#include "models/llama.h"
#include "models/registry.h"

namespace forerun {
namespace {

using ConvLayer = PreNormLayer<ShortConv>;

std::vector<bool> read_conv_layers(const Fields& fields, int layers) {
  std::vector<bool> is_conv = read_layer_types(fields, layers, "conv", 1);
  const Json* full = fields.find("layer_types") == nullptr ? fields.find("full_attn_idxs") : nullptr;
  for (int i = 0; i < layers && full != nullptr; ++i) is_conv[i] = std::ranges::count(*full, Json(i)) == 0;
  return is_conv;
}

// A dense model's config gives a nominal MLP width. As in the first Llama, the true width is two thirds of
// that, scaled and rounded up.
int read_lfm2_width(const Fields& fields, int given) {
  if (!fields.flag("block_auto_adjust_ff_dim").value_or(true)) return given;
  const int width = 2 * given / 3;
  if (fields.is_null("block_ffn_dim_multiplier")) return width;
  const double scaled = fields.positive("block_ffn_dim_multiplier", 1) * width;
  if (scaled < 1 || scaled > kMaxWidth)
    fields.refuse("block_ffn_dim_multiplier",
                  fmt::format("a factor that gives a width from 1 to {}", kMaxWidth));
  return round_up(static_cast<int>(scaled), read_size(fields, "block_multiple_of", kMaxWidth, 256));
}

MoeConfig read_lfm2_moe_block(const Fields& fields, int hidden) {
  MoeConfig c{read_routing(fields, "num_experts"),
              {.hidden = hidden,
               .intermediate = read_size(fields, "moe_intermediate_size", kMaxExpertWidth),
               .names = MlpNames::numbered()}};
  c.routing.scoring = Scoring::kSigmoid;
  c.routing.normalizes = fields.flag("norm_topk_prob").value_or(true);
  c.routing.scale = static_cast<float>(fields.positive("routed_scaling_factor", 1));
  if (fields.flag("use_expert_bias").value_or(true)) c.names.router_bias = "expert_bias";
  return c;
}

DecoderSpec read_lfm2_layers(const ConfigFields& given, bool is_moe) {
  const ConfigFields fields =
      given.with_alias("rms_norm_eps", "norm_eps")
          .with_alias("tie_word_embeddings", "tie_embedding")
          .with_alias("intermediate_size", "block_ff_dim")
          .with_defaults(
              R"({"max_position_embeddings": 128000, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": true})");
  DecoderConfig c = read_decoder_config(fields);
  if (!is_moe) c.intermediate = read_lfm2_width(fields, c.intermediate);
  GqaConfig attention = read_gqa(fields, c);
  attention.qk_norm = c.norm;
  attention.names = {.output = "out_proj", .query_norm = "q_layernorm", .key_norm = "k_layernorm"};
  const ShortConvConfig conv{c.hidden, read_size(fields, "conv_L_cache", kMaxShortConvSpan, 3),
                             fields.flag("conv_bias").value_or(false)};
  if (conv.taps < 2) fields.refuse("conv_L_cache", "at least 2");
  const MlpConfig mlp{.hidden = c.hidden, .intermediate = c.intermediate, .names = MlpNames::numbered()};

  std::vector<LayerMaker> layers;
  for (const bool is_conv : read_conv_layers(fields, c.num_layers)) {
    std::optional<MoeConfig> moe;
    if (is_moe && std::ssize(layers) >= fields.integer("num_dense_layers").value_or(2))
      moe = read_lfm2_moe_block(fields, c.hidden);
    const LayerNames names{"operator_norm", is_conv ? "conv" : "self_attn", "ffn_norm", "feed_forward"};
    layers.push_back(is_conv ? maker_of<ConvLayer>({c.norm, conv, mlp, moe, names})
                             : maker_of<LlamaLayer>({c.norm, attention, mlp, moe, names}));
  }
  return decoder_of(c, layers);
}

}  // namespace

DecoderSpec read_lfm2(const ConfigFields& given) { return read_lfm2_layers(given, false); }
DecoderSpec read_lfm2_moe(const ConfigFields& given) { return read_lfm2_layers(given, true); }

}  // namespace forerun
