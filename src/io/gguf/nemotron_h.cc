// Nemotron-H and Nemotron 3 in GGUF.
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/mamba2.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

// A layer with an MLP width has an MLP or experts. Otherwise it is attention if it has KV heads, else
// Mamba-2.
void add_nemotron_layers(const File& file, const Fields& own, Json& config) {
  const std::vector<int> kv_heads = counts_by_layer(file, own, "attention.head_count_kv", 0);
  const std::vector<int> widths = counts_by_layer(file, own, "feed_forward_length", 0);
  std::string pattern;
  for (int i = 0; i < config["num_hidden_layers"]; ++i) {
    const bool has_router = file.find(fmt::format("blk.{}.ffn_gate_inp.weight", i)) != nullptr;
    pattern += widths[i] > 0 ? (has_router ? 'E' : '-') : kv_heads[i] > 0 ? '*' : 'M';
  }
  config.update({{"hybrid_override_pattern", pattern},
                 {"num_key_value_heads", std::max(std::ranges::max(kv_heads), 1)},
                 {"intermediate_size", std::max(std::ranges::max(widths), 1)}});
}

void add_nemotron_h(const File& file, const Fields& own, Json& config) {
  add_mtp_layers(own, config);
  add_nemotron_layers(file, own, config);
  const int heads = own.count("ssm.time_step_rank");
  if (own.count("ssm.inner_size") % heads != 0)
    own.refuse("ssm.inner_size", "a multiple of ssm.time_step_rank");
  config.update({{"partial_rotary_factor", 0},  // there is no RoPE, whatever rope.dimension_count says
                 {"mamba_num_heads", heads},
                 {"mamba_head_dim", own.count("ssm.inner_size") / heads},
                 {"n_groups", own.count("ssm.group_count")},
                 {"ssm_state_size", own.count("ssm.state_size")},
                 {"conv_kernel", own.count("ssm.conv_kernel")},
                 {"use_conv_bias", has_tensor_ending(file, ".ssm_conv1d.bias")},
                 {"use_bias", has_tensor_ending(file, ".ssm_in.bias")}});
  if (own.integer("expert_count").value_or(0) == 0) return;
  require_gating(own, kSigmoidGating);
  add_routed_experts(own, config);
  config["moe_shared_expert_intermediate_size"] = own.count("expert_shared_feed_forward_length");
  if (own.integer("moe_latent_size").value_or(0) != 0)
    config["moe_latent_size"] = own.count("moe_latent_size");
}

Modules nemotron_modules() {
  const Modules layer =
      joined(mamba2_modules("mixer."), {{"norm", "attn_norm"},
                                        {"mixer.q_proj", "attn_q"},
                                        {"mixer.k_proj", "attn_k"},
                                        {"mixer.v_proj", "attn_v"},
                                        {"mixer.o_proj", "attn_output"},
                                        {"mixer.up_proj", "ffn_up"},
                                        {"mixer.down_proj", "ffn_down"},
                                        {"mixer.gate", "ffn_gate_inp"},
                                        {"mixer.gate.e_score_correction_bias", "exp_probs_b.bias"},
                                        {"mixer.experts.up_proj", "ffn_up_exps.weight"},
                                        {"mixer.experts.down_proj", "ffn_down_exps.weight"},
                                        {"mixer.shared_experts.up_proj", "ffn_up_shexp"},
                                        {"mixer.shared_experts.down_proj", "ffn_down_shexp"},
                                        {"mixer.fc1_latent_proj", "ffn_latent_down"},
                                        {"mixer.fc2_latent_proj", "ffn_latent_up"}});
  // The MTP drafter's two layers, 0 for attention and 1 for the experts, are one block in the file.
  return joined(combined({{"", ""}, {"0.", ""}, {"1.", ""}}, layer), {{"1.norm", "post_attention_norm"}});
}

}  // namespace

// Files interleave the rows of Q and K as Llama's do. Without RoPE that changes no score, so it is not
// undone.
Architectures nemotron_architectures() {
  return {{"nemotron_h", "nemotron_h", add_nemotron_h, mamba2_layout, nemotron_modules()},
          {"nemotron_h_moe", "nemotron_h", add_nemotron_h, mamba2_layout, nemotron_modules()}};
}

}  // namespace forerun::gguf
