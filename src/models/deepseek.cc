// DeepSeek V2, V3 and V3.2: MLA, and after a few dense layers MoE with shared experts and group-limited
// routing. V3 routes by sigmoid scores with a bias. V3.2 adds the indexer of sparse attention.
#include <nlohmann/json.hpp>

#include "layers/mla_attention.h"
#include "models/pre_norm_layer.h"
#include "models/registry.h"

namespace forerun {
namespace {

using DeepSeekLayer = PreNormLayer<MlaAttention>;

enum class DeepSeekVersion { kV2, kV3, kV32 };

MlaConfig read_mla(const Fields& fields, int hidden, bool has_indexer) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (fields.flag(key).value_or(false)) fields.refuse(key, "false for this architecture");
  }
  MlaConfig c{hidden,
              {.heads = read_size(fields, "num_attention_heads", kMaxHeads),
               .kv_lora_rank = read_size(fields, "kv_lora_rank", 4096, 512),
               .nope_dim = read_size(fields, "qk_nope_head_dim", 1024, 128),
               .rope_dim = read_size(fields, "qk_rope_head_dim", 1024, 64),
               .v_dim = read_size(fields, "v_head_dim", 1024, 128),
               .interleaved_rope = fields.flag("rope_interleave").value_or(true)}};
  if (c.shape.rope_dim % 2 != 0) fields.refuse("qk_rope_head_dim", "even");
  c.query_rank = fields.is_null("q_lora_rank") ? 0 : read_size(fields, "q_lora_rank", 16'384, 1536);
  c.rope = read_layer_rope(fields, 0, c.shape.rope_dim);
  if (!has_indexer) return c;
  if (c.query_rank == 0) fields.refuse("q_lora_rank", "a number, since the indexer reads that vector");
  c.shape.index_heads = read_size(fields, "index_n_heads", kMaxHeads, 64);
  c.shape.index_head_dim = read_size(fields, "index_head_dim", 1024, 128);
  c.shape.index_top_k = read_size(fields, "index_topk", kMaxWidth, 2048);
  if (c.shape.index_head_dim < c.shape.rope_dim) fields.refuse("index_head_dim", "at least qk_rope_head_dim");
  return c;
}

void read_expert_groups(const Fields& fields, Routing& routing) {
  routing.groups = read_size(fields, "n_group", kMaxExpertGroups, 8);
  routing.kept_groups = read_size(fields, "topk_group", routing.groups, 4);
  if (routing.experts % routing.groups != 0 || routing.experts / routing.groups < routing.group_best)
    fields.refuse("n_group", fmt::format("a divisor of n_routed_experts that leaves at least {} in a group",
                                         routing.group_best));
  if (routing.experts / routing.groups * routing.kept_groups < routing.top_k)
    fields.refuse("topk_group", "enough groups to hold num_experts_per_tok");
}

MoeConfig read_deepseek_moe(const Fields& fields, int hidden, bool is_v2) {
  MoeConfig c{read_routing(fields, "n_routed_experts"),
              {hidden, read_size(fields, "moe_intermediate_size", kMaxExpertWidth)}};
  const char* scoring = is_v2 ? "softmax" : "sigmoid";
  if (fields.text("scoring_func").value_or(scoring) != scoring) fields.refuse("scoring_func", scoring);
  const std::string method = fields.required_text("topk_method");
  if (is_v2 ? method != "greedy" && method != "group_limited_greedy" : method != "noaux_tc")
    fields.refuse("topk_method", is_v2 ? "greedy or group_limited_greedy" : "noaux_tc");
  c.routing.scale = static_cast<float>(fields.positive("routed_scaling_factor"));
  if (!is_v2) {
    c.routing.is_sigmoid = true;
    c.routing.normalizes = fields.flag("norm_topk_prob").value_or(true);
    c.routing.group_best = 2;
    c.names.router_bias = "gate.e_score_correction_bias";
  }
  if (method != "greedy") read_expert_groups(fields, c.routing);
  if (fields.integer("n_shared_experts") != 0 && !fields.is_null("n_shared_experts"))
    c.shared_intermediate = c.expert.intermediate * read_size(fields, "n_shared_experts", 64, is_v2 ? 2 : 1);
  return c;
}

DecoderSpec read_deepseek(const ConfigFields& fields, DeepSeekVersion version) {
  const DecoderConfig c = read_decoder_config(fields);
  const DeepSeekLayer::Config sparse{
      .norm = c.norm,
      .attention = read_mla(fields, c.hidden, version == DeepSeekVersion::kV32),
      .mlp = {c.hidden, c.intermediate},
      .moe = read_deepseek_moe(fields, c.hidden, version == DeepSeekVersion::kV2)};
  if (fields.count("moe_layer_freq", 1) != 1) fields.refuse("moe_layer_freq", "1");
  const Json* types = fields.find("mlp_layer_types");
  if (types != nullptr && (!types->is_array() || std::ssize(*types) != c.num_layers))
    fields.refuse("mlp_layer_types", "a list with num_hidden_layers entries");

  std::vector layers(c.num_layers, sparse);
  for (int i = 0; i < c.num_layers; ++i) {
    if (types != nullptr ? (*types)[i] != "sparse" : i < fields.integer("first_k_dense_replace"))
      layers[i].moe.reset();
  }
  DecoderSpec spec = decoder_of<DeepSeekLayer>(c, layers);
  spec.make_mtp_layer = DeepSeekLayer::mtp_maker(sparse);
  return spec;
}

constexpr const char* kDeepSeekV3Defaults = R"({"max_position_embeddings": 4096, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "topk_method": "noaux_tc", "routed_scaling_factor": 2.5, "first_k_dense_replace": 3})";

}  // namespace

DecoderSpec read_deepseek_v2(const ConfigFields& given) {
  return read_deepseek(given.with_defaults(R"({"max_position_embeddings": 2048, "n_routed_experts": 64,
      "topk_method": "greedy", "routed_scaling_factor": 1, "first_k_dense_replace": 0})"),
                       DeepSeekVersion::kV2);
}

DecoderSpec read_deepseek_v3(const ConfigFields& given) {
  return read_deepseek(given.with_defaults(kDeepSeekV3Defaults), DeepSeekVersion::kV3);
}

DecoderSpec read_deepseek_v32(const ConfigFields& given) {
  return read_deepseek(
      given.with_defaults(R"({"max_position_embeddings": 163840})").with_defaults(kDeepSeekV3Defaults),
      DeepSeekVersion::kV32);
}

}  // namespace forerun
