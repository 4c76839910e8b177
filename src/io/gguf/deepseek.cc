// DeepSeek V2 to V3.2 in GGUF, and also Kimi K2 and GLM, which have the same kind of MoE.
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

void add_deepseek_moe(const Fields& own, Json& config) {
  add_mtp_layers(own, config);
  add_routed_experts(own, config);
  config.update({{"n_shared_experts", own.integer("expert_shared_count").value_or(0)},
                 {"first_k_dense_replace", own.integer("leading_dense_block_count").value_or(0)}});
}

// In files that split attn_kv_b, key_length and value_length are those of the latent vector.
void add_mla(const Fields& own, Json& config) {
  const bool is_split = own.find("attention.key_length_mla") != nullptr;
  const char* key_length = is_split ? "attention.key_length_mla" : "attention.key_length";
  const int rope_dim = own.count("rope.dimension_count");
  if (own.count(key_length) <= rope_dim) own.refuse(key_length, "more than rope.dimension_count");
  config.update(
      {{"kv_lora_rank", own.count("attention.kv_lora_rank")},
       {"q_lora_rank", nullptr},
       {"qk_rope_head_dim", rope_dim},
       {"qk_nope_head_dim", own.count(key_length) - rope_dim},
       {"v_head_dim", own.count(is_split ? "attention.value_length_mla" : "attention.value_length")}});
  if (own.integer("attention.q_lora_rank").value_or(0) != 0)
    config["q_lora_rank"] = own.count("attention.q_lora_rank");
  // The file has a tenth of mscale_all_dim, and no mscale, which in published configs is the same.
  const double mscale = 10 * own.number("rope.scaling.yarn_log_multiplier").value_or(0);
  config["rope_parameters"].update({{"mscale", mscale}, {"mscale_all_dim", mscale}});
}

// Early files have no keys for the groups of experts. These are from the published configs of V2 and V3.
void add_published_groups(Json& config) {
  for (const auto& [experts, kept] : {std::pair{160, 3}, {256, 4}}) {
    if (config["n_routed_experts"] == experts) config.update({{"n_group", 8}, {"topk_group", kept}});
  }
}

// V2 and V3 share this architecture, and some files omit the gating function. So V3 is recognised by its
// router's bias.
void add_deepseek2(const File& file, const Fields& own, Json& config) {
  add_deepseek_moe(own, config);
  add_mla(own, config);
  if (own.find("expert_group_count") == nullptr) add_published_groups(config);
  if (has_tensor_ending(file, ".exp_probs_b.bias")) return require_gating(own, kSigmoidGating);
  require_gating(own, kSoftmaxGating);
  if (config["norm_topk_prob"] == true) own.refuse("expert_weights_norm", "false with softmax gating");
  config.update({{"model_type", "deepseek_v2"},
                 {"topk_method", config["n_group"] == 1 ? "greedy" : "group_limited_greedy"}});
}

void add_deepseek32(const File&, const Fields& own, Json& config) {
  require_gating(own, kSigmoidGating);
  add_deepseek_moe(own, config);
  add_mla(own, config);
  add_indexer(own, config);
}

void add_glm_dsa(const File& file, const Fields& own, Json& config) {
  constexpr int kContextOfGlm52 = 1 << 20;
  add_deepseek32(file, own, config);
  if (own.find("attention.indexer.types") == nullptr) {
    // Early files do not say which layers share an indexer. GLM-5.2, recognised by its context length, shares
    // them, and earlier models do not.
    if (own.count("context_length") >= kContextOfGlm52)
      config.update({{"index_topk_freq", 4}, {"index_skip_topk_offset", 3}});
    return;
  }
  const std::vector<double> is_full = list_of(file, "attention.indexer.types");
  const int layers = config["num_hidden_layers"];
  if (std::ssize(is_full) < layers || is_full[0] == 0)
    own.refuse("attention.indexer.types", "a flag for each layer, and true for the first");
  for (int i = 0; i < layers; ++i) config["indexer_types"].push_back(is_full[i] != 0 ? "full" : "shared");
}

void add_glm4_moe(const File& file, const Fields& own, Json& config) {
  require_gating(own, kSigmoidGating);
  add_deepseek_moe(own, config);
  add_partial_rope(own, config);
  config["use_qk_norm"] = has_tensor_ending(file, ".attn_q_norm.weight");
}

// kv_b_proj has each head's key rows and then its value rows. Most files have the transposed key rows of all
// heads in attn_k_b, and the value rows in attn_v_b.
Layout mla_layout(const Json& config, const std::string& name) {
  if (!name.ends_with(".attn_k_b.weight")) return {};
  const int heads = config["num_attention_heads"];
  const int rank = config["kv_lora_rank"];
  const int keys = config["qk_nope_head_dim"];
  const int values = config["v_head_dim"];
  const auto stored_row = [=](int row) {
    const int head = row / (keys + values);
    const int own = row % (keys + values);
    return own < keys ? head * keys + own : heads * keys + head * values + own - keys;
  };
  return {.stored_row = stored_row,
          .part_shapes = {{heads, rank, keys}, {heads, values, rank}},
          .transposes_first = true};
}

}  // namespace

Architectures deepseek_architectures() {
  const Modules moe{{"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
                    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
                    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
                    {"mlp.shared_experts.down_proj", "ffn_down_shexp"}};
  const Modules mla = joined(moe, {{"self_attn.q_a_proj", "attn_q_a"},
                                   {"self_attn.q_a_layernorm", "attn_q_a_norm"},
                                   {"self_attn.q_b_proj", "attn_q_b"},
                                   {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
                                   {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
                                   {"self_attn.kv_b_proj", "attn_kv_b"},
                                   {"self_attn.indexer.wk", "indexer.attn_k"},
                                   {"self_attn.indexer.k_norm", "indexer.k_norm"},
                                   {"self_attn.indexer.wq_b", "indexer.attn_q_b"},
                                   {"self_attn.indexer.weights_proj", "indexer.proj"}});
  const TwoParts kv_b{"attn_kv_b", "attn_k_b", "attn_v_b"};
  return {{"deepseek2", "deepseek_v3", add_deepseek2, mla_layout, mla, "", kv_b},
          {"deepseek32", "deepseek_v32", add_deepseek32, mla_layout, mla, "", kv_b},
          // A layer that shares an indexer may still have a copy of its tensors.
          {"glm-dsa", "glm_moe_dsa", add_glm_dsa, mla_layout, mla, ".indexer.", kv_b},
          {"glm4moe", "glm4_moe", add_glm4_moe, nullptr,
           joined(moe, {{"post_attention_layernorm", "post_attention_norm"}})}};
}

}  // namespace forerun::gguf
