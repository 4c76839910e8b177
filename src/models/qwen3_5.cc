// Qwen3.5, dense and MoE: a gated delta net in most layers, and gated GQA with partial RoPE in the others.
#include <climits>

#include "layers/gated_delta_net.h"
#include "models/pre_norm_layer.h"
#include "models/registry.h"

namespace forerun {
namespace {

using FullAttentionLayer = PreNormLayer<GqaAttention>;
using LinearAttentionLayer = PreNormLayer<GatedDeltaNet>;

GqaConfig read_gated_attention(const Fields& fields, const DecoderConfig& decoder) {
  GqaConfig c{.hidden = decoder.hidden,
              .heads = read_heads(fields, decoder),
              .qk_norm = decoder.norm,
              .has_output_gate = true};
  read_attention_bias(fields, c);
  c.rotary_dim = static_cast<int>(c.heads.head_dim * partial_rotary_factor(fields).value_or(0.25));
  if (c.rotary_dim < 2 || c.rotary_dim > c.heads.head_dim || c.rotary_dim % 2 != 0)
    fields.refuse("partial_rotary_factor", "a share of head_dim that is an even number of elements");
  c.rope = read_layer_rope(fields, 0, c.heads.head_dim, c.rotary_dim);
  return c;
}

DeltaNetConfig read_delta_net(const Fields& fields, const DecoderConfig& decoder) {
  const DeltaShape shape{read_size(fields, "linear_num_key_heads", 128, 16),
                         read_size(fields, "linear_num_value_heads", 128, 32),
                         read_size(fields, "linear_key_head_dim", kMaxDeltaKeyDim, 128),
                         read_size(fields, "linear_value_head_dim", kMaxDeltaValueDim, 128),
                         read_size(fields, "linear_conv_kernel_dim", kMaxTaps, 4)};
  if (shape.value_heads % shape.key_heads != 0)
    fields.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads");
  if (shape.taps < 2) fields.refuse("linear_conv_kernel_dim", "at least 2");
  // A request's state is one matrix row, whose width must fit an int.
  read_size(fields, "num_hidden_layers", INT_MAX / shape.state_floats());
  return {decoder.hidden, shape, decoder.norm.epsilon};
}

DecoderSpec read_qwen35_layers(const ConfigFields& given, bool is_moe) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 32768, "head_dim": 256})");
  DecoderConfig c = read_decoder_config(fields);
  c.norm.offset = 1;
  c.announces_mtp = fields.integer("mtp_num_hidden_layers").value_or(0) > 0;
  FullAttentionLayer::Config full{
      .norm = c.norm, .attention = read_gated_attention(fields, c), .mlp = {c.hidden, c.intermediate}};
  if (is_moe) {
    full.moe = {.routing = read_routing(fields, "num_experts"),
                .expert = {c.hidden, read_size(fields, "moe_intermediate_size", kMaxExpertWidth)},
                .shared_intermediate = read_size(fields, "shared_expert_intermediate_size", kMaxWidth),
                .names = {.shared = "shared_expert", .shared_gate = "shared_expert_gate"}};
    full.moe->routing.normalizes = true;
  }
  const LinearAttentionLayer::Config linear{c.norm, read_delta_net(fields, c), full.mlp, full.moe};
  const std::vector<bool> is_linear =
      read_layer_types(fields, c.num_layers, "linear_attention", fields.count("full_attention_interval", 4));
  const auto make_layers = [=](const Builder& b) {
    DecoderLayers layers(c.num_layers);
    for (int i = 0; i < c.num_layers; ++i) {
      if (is_linear[i]) {
        layers[i] = std::make_unique<LinearAttentionLayer>(b / "model.layers" / i, linear, "linear_attn");
      } else {
        layers[i] = std::make_unique<FullAttentionLayer>(b / "model.layers" / i, full);
      }
    }
    return layers;
  };
  return {c, make_layers, FullAttentionLayer::mtp_maker(full)};
}

}  // namespace

DecoderSpec read_qwen3_5(const ConfigFields& given) { return read_qwen35_layers(given, false); }

DecoderSpec read_qwen3_5_moe(const ConfigFields& given) {
  return read_qwen35_layers(given.with_defaults(R"({"intermediate_size": 1024, "num_experts": 256,
      "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})"),
                            true);
}

}  // namespace forerun
