// Qwen3.5 in GGUF.
#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

void add_qwen35(const File&, const Fields& own, Json& config) {
  constexpr int kWidestSpan = 32;  // the largest block with one scale: reordering heads must not split one
  const int heads = own.count("ssm.time_step_rank");
  const int values = own.count("ssm.inner_size");
  if (values % heads != 0 || values / heads % kWidestSpan != 0)
    own.refuse("ssm.inner_size", fmt::format("a multiple of {} for each of {} heads", kWidestSpan, heads));
  add_mtp_layers(own, config);
  add_partial_rope(own, config);
  config.update({{"full_attention_interval", own.count("full_attention_interval", 4)},
                 {"linear_num_key_heads", own.count("ssm.group_count")},
                 {"linear_num_value_heads", heads},
                 {"linear_key_head_dim", own.count("ssm.state_size")},
                 {"linear_value_head_dim", values / heads},
                 {"linear_conv_kernel_dim", own.count("ssm.conv_kernel")}});
}

void add_qwen35_moe(const File& file, const Fields& own, Json& config) {
  add_qwen35(file, own, config);
  config.update({{"intermediate_size", nullptr},
                 {"num_experts", own.count("expert_count")},
                 {"num_experts_per_tok", own.count("expert_used_count")},
                 {"moe_intermediate_size", own.count("expert_feed_forward_length")},
                 {"shared_expert_intermediate_size", own.count("expert_shared_feed_forward_length")}});
}

// GGUF reorders the value heads: the first one of every key head, then the second of each, and so on.
Layout qwen35_layout(const Json& config, const std::string& name) {
  const int keys = config["linear_num_key_heads"];
  const int values = config["linear_num_value_heads"];
  const int width = config["linear_value_head_dim"];
  const auto heads_from = [=](int first, int rows) {
    return [=, group = values / keys](int row) {
      const int head = (row - first) / rows;
      return row < first ? row : row + (head % group * keys + head / group - head) * rows;
    };
  };
  const auto is = [&](const char* module) { return name.find(module) != std::string::npos; };
  if (is(".attn_qkv.") || is(".ssm_conv1d."))
    return {heads_from(2 * keys * config["linear_key_head_dim"].get<int>(), width)};
  if (is(".attn_gate.")) return {heads_from(0, width)};
  if (is(".ssm_alpha.") || is(".ssm_beta.") || is(".ssm_dt.")) return {heads_from(0, 1)};
  if (name.ends_with(".ssm_a")) return {heads_from(0, 1), {}, [](float rate) { return std::log(-rate); }};
  if (is("norm.weight") && !is(".ssm_norm.")) return {.original = [](float scale) { return scale - 1; }};
  Layout layout;
  for (int head = 0; is(".ssm_out.") && head < values; ++head)
    layout.stored_inputs.push_back(heads_from(0, 1)(head));
  return layout;
}

Modules qwen35_modules() {
  return {{"post_attention_layernorm", "post_attention_norm"},
          {"linear_attn.in_proj_qkv", "attn_qkv"},
          {"linear_attn.in_proj_z", "attn_gate"},
          {"linear_attn.in_proj_a", "ssm_alpha"},
          {"linear_attn.in_proj_b", "ssm_beta"},
          {"linear_attn.A_log", "ssm_a"},
          {"linear_attn.dt_bias", "ssm_dt.bias"},
          {"linear_attn.conv1d", "ssm_conv1d"},
          {"linear_attn.norm", "ssm_norm"},
          {"linear_attn.out_proj", "ssm_out"},
          {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
          {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
          {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
          {"mlp.shared_expert.down_proj", "ffn_down_shexp"}};
}

}  // namespace

Architectures qwen35_architectures() {
  return {{"qwen35", "qwen3_5_text", add_qwen35, qwen35_layout, qwen35_modules()},
          {"qwen35moe", "qwen3_5_moe_text", add_qwen35_moe, qwen35_layout, qwen35_modules()}};
}

}  // namespace forerun::gguf
