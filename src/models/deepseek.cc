// DeepSeek V2, V3 and V3.2: MLA, and after a few dense layers MoE with shared experts and group-limited
// routing. V3 routes by sigmoid scores with a bias. V3.2 adds the indexer of sparse attention. Kimi K2 is V3
// with other sizes.
#include "models/deepseek.h"

#include <nlohmann/json.hpp>

#include "models/registry.h"

namespace forerun {
namespace {

MoeConfig with_experts(const Fields& fields, const Routing& routing, int hidden, int usual_shared) {
  MoeConfig c{routing, {hidden, read_size(fields, "moe_intermediate_size", kMaxExpertWidth)}};
  if (fields.integer("n_shared_experts") != 0 && !fields.is_null("n_shared_experts"))
    c.shared_intermediate = c.expert.intermediate * read_size(fields, "n_shared_experts", 64, usual_shared);
  return c;
}

MoeConfig read_deepseek_v2_moe(const Fields& fields, int hidden) {
  Routing routing = read_routing(fields, "n_routed_experts");
  if (fields.text("scoring_func").value_or("softmax") != "softmax") fields.refuse("scoring_func", "softmax");
  const std::string method = fields.required_text("topk_method");
  if (method != "greedy" && method != "group_limited_greedy")
    fields.refuse("topk_method", "greedy or group_limited_greedy");
  routing.scale = static_cast<float>(fields.positive("routed_scaling_factor"));
  if (method != "greedy") read_expert_groups(fields, routing);
  return with_experts(fields, routing, hidden, 2);
}

DecoderSpec read_deepseek(const ConfigFields& fields, MoeConfig (*read_moe)(const Fields&, int),
                          bool has_indexer) {
  const DecoderConfig c = read_decoder_config(fields);
  return deepseek_like_decoder<DeepSeekLayer>(fields, c,
                                              {c.norm,
                                               read_mla(fields, c.hidden, has_indexer),
                                               {c.hidden, c.intermediate},
                                               read_moe(fields, c.hidden)});
}

constexpr const char* kDeepSeekV3Defaults = R"({"max_position_embeddings": 4096, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3})";

}  // namespace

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

MoeConfig read_deepseek_v3_moe(const Fields& fields, int hidden) {
  MoeConfig c = with_experts(fields, read_sigmoid_routing(fields), hidden, 1);
  c.names.router_bias = "gate.e_score_correction_bias";
  return c;
}

std::vector<bool> read_dense_layers(const Fields& fields, int layers) {
  if (fields.count("moe_layer_freq", 1) != 1) fields.refuse("moe_layer_freq", "1");
  const std::vector<std::string> types =
      read_layer_list(fields, "mlp_layer_types", layers, {"dense", "sparse"});
  std::vector<bool> is_dense(layers);
  for (int i = 0; i < layers; ++i)
    is_dense[i] = !types.empty() ? types[i] == "dense" : i < fields.integer("first_k_dense_replace");
  return is_dense;
}

DecoderSpec read_deepseek_v2(const ConfigFields& given) {
  return read_deepseek(given.with_defaults(R"({"max_position_embeddings": 2048, "n_routed_experts": 64,
      "topk_method": "greedy", "routed_scaling_factor": 1, "first_k_dense_replace": 0})"),
                       read_deepseek_v2_moe, false);
}

DecoderSpec read_deepseek_v3(const ConfigFields& given) {
  return read_deepseek(given.with_defaults(kDeepSeekV3Defaults), read_deepseek_v3_moe, false);
}

DecoderSpec read_deepseek_v32(const ConfigFields& given) {
  return read_deepseek(
      given.with_defaults(R"({"max_position_embeddings": 163840})").with_defaults(kDeepSeekV3Defaults),
      read_deepseek_v3_moe, true);
}

}  // namespace forerun
