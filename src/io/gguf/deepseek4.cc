// DeepSeek-V4 in GGUF.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

// The file has a limit for each layer, for the routed experts and perhaps for the shared one.
double read_swiglu_limit(const File& file, const Fields& own) {
  const auto limits_of = [&](const char* key) {
    const Json* stored = own.find(key);
    return stored == nullptr || stored->is_array() ? list_of(file, key) : std::vector{own.positive(key)};
  };
  const std::vector<double> routed = limits_of("swiglu_clamp_exp");
  for (const char* key : {"swiglu_clamp_exp", "swiglu_clamp_shexp"}) {
    if (routed.empty() ||
        std::ranges::any_of(limits_of(key), [&](double own_limit) { return own_limit != routed[0]; }))
      own.refuse(key, "the same number for all layers and experts");
  }
  return routed[0];
}

void add_deepseek4(const File& file, const Fields& own, Json& config) {
  require_gating(own, kSqrtSoftplusGating);
  // Some files announce an MTP layer that block_count does not include.
  if (has_tensor_ending(file, ".nextn.eh_proj.weight")) add_mtp_layers(own, config);
  add_routed_experts(own, config);
  add_indexer(own, config);
  if (config["norm_topk_prob"] == false) own.refuse("expert_weights_norm", "true");
  config.update({{"intermediate_size", own.count("expert_feed_forward_length")},
                 {"n_shared_experts", own.count("expert_shared_count")},
                 {"num_hash_layers", own.integer("hash_layer_count").value_or(0)},
                 {"swiglu_limit", read_swiglu_limit(file, own)},
                 {"q_lora_rank", own.count("attention.q_lora_rank")},
                 {"o_groups", own.count("attention.output_group_count")},
                 {"o_lora_rank", own.count("attention.output_lora_rank")},
                 {"sliding_window", own.count("attention.sliding_window")},
                 {"compress_ratios", list_of(file, "attention.compress_ratios")},
                 {"qk_rope_head_dim", own.count("rope.dimension_count")},
                 {"rope_theta", own.positive("rope.freq_base", 10'000)},
                 {"compress_rope_theta", own.positive("attention.compress_rope_freq_base")},
                 {"hc_mult", own.count("hyper_connection.count")},
                 {"hc_sinkhorn_iters", own.count("hyper_connection.sinkhorn_iterations")},
                 {"hc_eps", own.positive("hyper_connection.epsilon")}});
}

Modules deepseek4_modules() {
  Modules modules{{"attn_norm", "attn_norm"},
                  {"attn.attn_sink", "attn_sinks.weight"},
                  {"attn.wq_a", "attn_q_a"},
                  {"attn.q_norm", "attn_q_a_norm"},
                  {"attn.wq_b", "attn_q_b"},
                  {"attn.wkv", "attn_kv"},
                  {"attn.kv_norm", "attn_kv_a_norm"},
                  {"attn.wo_a", "attn_output_a"},
                  {"attn.wo_b", "attn_output_b"},
                  {"attn.indexer.wq_b", "indexer.attn_q_b"},
                  {"attn.indexer.weights_proj", "indexer.proj"},
                  {"ffn_norm", "ffn_norm"},
                  {"ffn.gate", "ffn_gate_inp"},
                  {"ffn.gate.bias", "exp_probs_b.bias"},
                  {"ffn.gate.tid2eid", "ffn_gate_tid2eid.weight"},
                  {"ffn.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                  {"ffn.experts.down_proj", "ffn_down_exps.weight"},
                  {"ffn.shared_experts.w1", "ffn_gate_shexp"},
                  {"ffn.shared_experts.w3", "ffn_up_shexp"},
                  {"ffn.shared_experts.w2", "ffn_down_shexp"}};
  const Modules compressors{{"attn.compressor.", "attn_compressor_"},
                            {"attn.indexer.compressor.", "indexer_compressor_"}};
  modules.merge(
      combined(compressors, {{"wkv", "kv"}, {"wgate", "gate"}, {"ape", "ape.weight"}, {"norm", "norm"}}));
  const Modules connections{
      {"hc_attn_", "hc_attn_"}, {"hc_ffn_", "hc_ffn_"}, {"model.hc_head_", "output_hc_"}};
  modules.merge(
      combined(connections, {{"fn", "fn.weight"}, {"base", "base.weight"}, {"scale", "scale.weight"}}));
  return modules;
}

}  // namespace

Architectures deepseek4_architectures() {
  return {{.name = "deepseek4",
           .model_type = "deepseek_v4",
           .add_own = add_deepseek4,
           .modules = deepseek4_modules(),
           .unread = ".exp_probs_b_vl.",  // the router's bias for image tokens
           .reads_mtp = false}};
}

}  // namespace forerun::gguf
