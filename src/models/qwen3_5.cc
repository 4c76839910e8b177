// Qwen3.5, dense and MoE: a gated delta net in most layers, and gated GQA with partial RoPE in the others.
// Qwen3-Next has the same layers, with other fused tensors.
#include "models/qwen3_5.h"

#include <nlohmann/json.hpp>

#include "models/llama.h"
#include "models/registry.h"

namespace forerun {
namespace {

using LinearAttentionLayer = PreNormLayer<GatedDeltaNet>;

enum class Qwen35Kind { kDense, kMoe, kNext };

DecoderSpec read_qwen35_layers(const ConfigFields& given, Qwen35Kind kind) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 32768, "head_dim": 256})");
  const DecoderConfig c = read_qwen35_decoder(fields);
  LlamaLayerConfig full{c.norm, read_gated_attention(fields, c, 0.25), {c.hidden, c.intermediate}};
  if (kind != Qwen35Kind::kNext) full.attention.rope.sections = read_rope_sections(fields, {11, 10});
  if (kind != Qwen35Kind::kDense) {
    MoeConfig& moe = full.moe.emplace(read_qwen35_moe(fields, c.hidden));
    if (kind == Qwen35Kind::kMoe) moe.routing.normalizes = true;
  }
  DeltaNetConfig delta_net = read_delta_net(fields, c);
  delta_net.groups_by_head = kind == Qwen35Kind::kNext;

  std::vector<LayerMaker> layers;
  for (const bool is_linear : read_layer_types(fields, c.num_layers, "linear_attention",
                                               fields.count("full_attention_interval", 4))) {
    LlamaLayerConfig own = full;
    if (kind == Qwen35Kind::kNext && is_dense_qwen_layer(fields, static_cast<int>(layers.size())))
      own.moe.reset();
    layers.push_back(is_linear ? maker_of<LinearAttentionLayer>(
                                     {c.norm, delta_net, own.mlp, own.moe, {.attention = "linear_attn"}})
                               : maker_of<LlamaLayer>(own));
  }
  DecoderSpec spec = decoder_of(c, layers);
  spec.make_mtp_layer = LlamaLayer::mtp_maker(full);
  return spec;
}

}  // namespace

DecoderConfig read_qwen35_decoder(const ConfigFields& fields) {
  DecoderConfig c = read_decoder_config(fields);
  c.norm.offset = 1;
  c.announces_mtp |= fields.integer("mtp_num_hidden_layers").value_or(0) > 0;
  return c;
}

GqaConfig read_gated_attention(const Fields& fields, const DecoderConfig& decoder, double rotary_share) {
  GqaConfig c = read_partial_gqa(fields, decoder, rotary_share);
  c.qk_norm = decoder.norm;
  c.has_output_gate = true;
  read_attention_bias(fields, c);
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
  return {decoder.hidden, shape, decoder.norm.epsilon};
}

MoeConfig read_qwen35_moe(const Fields& fields, int hidden) {
  MoeConfig c{.routing = read_routing(fields, "num_experts"),
              .expert = {hidden, read_size(fields, "moe_intermediate_size", kMaxExpertWidth, 512)},
              .shared_intermediate = read_size(fields, "shared_expert_intermediate_size", kMaxWidth, 512),
              .names = {.shared = "shared_expert", .shared_gate = "shared_expert_gate"}};
  c.routing.normalizes = fields.flag("norm_topk_prob").value_or(true);
  return c;
}

DecoderSpec read_qwen3_5(const ConfigFields& given) { return read_qwen35_layers(given, Qwen35Kind::kDense); }

DecoderSpec read_qwen3_5_moe(const ConfigFields& given) {
  return read_qwen35_layers(
      given.with_defaults(R"({"intermediate_size": 1024, "num_experts": 256, "num_experts_per_tok": 8})"),
      Qwen35Kind::kMoe);
}

DecoderSpec read_qwen3_next(const ConfigFields& given) {
  return read_qwen35_layers(given.with_defaults(R"({"num_experts": 512, "num_experts_per_tok": 10})"),
                            Qwen35Kind::kNext);
}

}  // namespace forerun
