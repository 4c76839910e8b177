// LFM2 in GGUF.
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

void add_lfm2(const File& file, const Fields& own, Json& config) {
  add_hybrid_layers(file, own, "conv", config);
  config.update({{"block_auto_adjust_ff_dim", false},  // feed_forward_length is the true width
                 {"conv_L_cache", own.count("shortconv.l_cache")},
                 {"conv_bias", has_tensor_ending(file, ".shortconv.conv.bias")}});
}

void add_lfm2_moe(const File& file, const Fields& own, Json& config) {
  require_gating(own, kSigmoidGating);
  add_lfm2(file, own, config);
  add_routed_experts(own, config);
  config.update({{"num_experts", own.count("expert_count")},
                 {"num_dense_layers", own.integer("leading_dense_block_count").value_or(0)},
                 {"norm_topk_prob", own.flag("expert_weights_norm").value_or(true)},
                 {"use_expert_bias", has_tensor_ending(file, ".exp_probs_b.bias")}});
}

}  // namespace

Architectures lfm2_architectures() {
  const Modules modules{{"model.norm", "token_embd_norm"},
                        {"operator_norm", "attn_norm"},
                        {"ffn_norm", "ffn_norm"},
                        {"self_attn.q_layernorm", "attn_q_norm"},
                        {"self_attn.k_layernorm", "attn_k_norm"},
                        {"self_attn.out_proj", "attn_output"},
                        {"conv.in_proj", "shortconv.in_proj"},
                        {"conv.conv", "shortconv.conv"},
                        {"conv.out_proj", "shortconv.out_proj"},
                        {"feed_forward.w1", "ffn_gate"},
                        {"feed_forward.w3", "ffn_up"},
                        {"feed_forward.w2", "ffn_down"},
                        {"feed_forward.gate", "ffn_gate_inp"},
                        {"feed_forward.expert_bias", "exp_probs_b.bias"},
                        {"feed_forward.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                        {"feed_forward.experts.down_proj", "ffn_down_exps.weight"}};
  return {{"lfm2", "lfm2", add_lfm2, nullptr, modules},
          {"lfm2moe", "lfm2_moe", add_lfm2_moe, nullptr, modules}};
}

}  // namespace forerun::gguf
