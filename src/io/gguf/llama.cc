// Llama in GGUF, and the families that differ from it in a few keys or names.
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

// Mistral and Mixtral have no architecture of their own.
void add_llama(const File& file, const Fields& own, Json& config) {
  add_sliding_window(own, config);
  if (config.contains("sliding_window")) config["model_type"] = "mistral";
  if (own.integer("expert_count").value_or(0) == 0) return;
  if (file.find("blk.0.ffn_down.0.weight") != nullptr)
    fail("{} has a tensor for each expert, as files from before April 2024 do; use a newer file",
         file.name());
  config["model_type"] = "mixtral";
  add_experts(own, config);
}

void add_qwen3_moe(const File&, const Fields& own, Json& config) {
  add_experts(own, config);
  config["moe_intermediate_size"] = own.count("expert_feed_forward_length");
  config["norm_topk_prob"] = own.flag("expert_weights_norm").value_or(true);
}

void add_qwen3_vl_moe(const File& file, const Fields& own, Json& config) {
  add_qwen3_moe(file, own, config);
  add_rope_sections(file, own, config);
}

// Only recent files say which layers have RoPE. In the others, every fourth layer lacks it.
void add_smollm3(const File& file, const Fields& own, Json& config) {
  if (own.find("attention.rope_pattern") == nullptr) return;
  config["no_rope_layers"] = list_of(file, "attention.rope_pattern");
  if (std::ssize(config["no_rope_layers"]) != own.count("block_count"))
    own.refuse("attention.rope_pattern", "a flag for each layer");
}

void add_mistral3(const File&, const Fields& own, Json& config) {
  add_sliding_window(own, config);
  config["rope_parameters"].update(
      {{"mscale", 1},
       {"mscale_all_dim", own.number("rope.scaling.yarn_log_multiplier").value_or(0)},
       {"llama_4_scaling_beta", own.number("attention.temperature_scale").value_or(0)}});
}

// LongRoPE's factors are tensors.
void add_phi3(const File& file, const Fields& own, Json& config) {
  add_sliding_window(own, config);
  add_partial_rope(own, config);
  if (!has_tensor_ending(file, "rope_factors_long.weight") &&
      !has_tensor_ending(file, "rope_factors_short.weight"))
    return;
  const int pairs = own.count("rope.dimension_count", config["head_dim"].get<int>()) / 2;
  config["rope_parameters"].update(
      {{"rope_type", "longrope"},
       {"long_factor", read_divisors(file, "rope_factors_long.weight", pairs)},
       {"short_factor", read_divisors(file, "rope_factors_short.weight", pairs)},
       {"original_max_position_embeddings", own.count("rope.scaling.original_context_length")},
       {"attention_factor", own.positive("rope.scaling.attn_factor", 1)}});
}

void add_minimax_m2(const File&, const Fields& own, Json& config) {
  require_gating(own, kSigmoidGating);
  add_experts(own, config);
  add_partial_rope(own, config);
  config["intermediate_size"] = own.count("expert_feed_forward_length");
}

}  // namespace

Layout paired_rows(const Json& config, const std::string& name) {
  if (name.find(".attn_q.") == std::string::npos && name.find(".attn_k.") == std::string::npos) return {};
  return {[width = config["head_dim"].get<int>()](int row) {
    const int element = row % width;
    return row - element + element % (width / 2) * 2 + element / (width / 2);
  }};
}

Architectures llama_architectures() {
  const Modules mixtral{{"block_sparse_moe.gate", "ffn_gate_inp"},
                        {"block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias"},
                        {"block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                        {"block_sparse_moe.experts.down_proj", "ffn_down_exps.weight"}};
  const Modules phi3{{"self_attn.qkv_proj", "attn_qkv"}, {"mlp.gate_up_proj", "ffn_up"}};
  return {{"llama", "llama", add_llama, paired_rows, mixtral},
          {"smollm3", "smollm3", add_smollm3, paired_rows},
          {"mistral3", "ministral3", add_mistral3, paired_rows},
          {"phi3", "phi3", add_phi3, nullptr, phi3, "rope_factors_"},
          {"minimax-m2", "minimax_m2", add_minimax_m2, nullptr, mixtral},
          {"qwen2", "qwen2"},
          {"qwen3", "qwen3"},
          {"qwen3moe", "qwen3_moe", add_qwen3_moe},
          {"qwen3vl", "qwen3_vl_text", add_rope_sections},
          {"qwen3vlmoe", "qwen3_vl_moe_text", add_qwen3_vl_moe}};
}

}  // namespace forerun::gguf
