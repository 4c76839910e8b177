// Qwen3-Next and Qwen3.5 in GGUF.
#include "io/gguf/qwen35.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "io/gguf/mamba2.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

// A value head's width must be a multiple of `unit`.
void add_delta_net(const Fields& own, int unit, Json& config) {
  const int heads = own.count("ssm.time_step_rank");
  const int values = own.count("ssm.inner_size");
  if (values % heads != 0 || values / heads % unit != 0)
    own.refuse("ssm.inner_size", fmt::format("a multiple of {} for each of {} heads", unit, heads));
  if (heads % own.count("ssm.group_count") != 0)
    own.refuse("ssm.group_count", "a divisor of ssm.time_step_rank");
  add_mtp_layers(own, config);
  add_partial_rope(own, config);
  config.update({{"full_attention_interval", own.count("full_attention_interval", 4)},
                 {"linear_num_key_heads", own.count("ssm.group_count")},
                 {"linear_num_value_heads", heads},
                 {"linear_key_head_dim", own.count("ssm.state_size")},
                 {"linear_value_head_dim", values / heads},
                 {"linear_conv_kernel_dim", own.count("ssm.conv_kernel")}});
}

void add_qwen35_experts(const Fields& own, Json& config) {
  config.update({{"intermediate_size", own.count("expert_feed_forward_length")},  // no layer has a dense MLP
                 {"num_experts", own.count("expert_count")},
                 {"num_experts_per_tok", own.count("expert_used_count")},
                 {"moe_intermediate_size", own.count("expert_feed_forward_length")},
                 {"shared_expert_intermediate_size", own.count("expert_shared_feed_forward_length")}});
}

void add_qwen3_next(const File&, const Fields& own, Json& config) {
  add_delta_net(own, 1, config);
  add_qwen35_experts(own, config);
}

void add_qwen35(const File& file, const Fields& own, Json& config) {
  constexpr int kWidestSpan = 32;  // the largest block with one scale: reordering heads must not split one
  add_delta_net(own, kWidestSpan, config);
  add_rope_sections(file, own, config);
}

// GGUF stores the 1 + w by which a norm scales. The gated norm of a recurrent layer scales by w.
Layout qwen_vector_layout(const Json& config, const std::string& name) {
  if (name.find("norm") == std::string::npos || name.ends_with(".ssm_norm.weight"))
    return mamba2_layout(config, name);
  return {.original = [](float scale) { return scale - 1; }};
}

// in_proj_qkvz has q, k, v and z for each key head in turn. Early files keep it, as ssm_in. The others have
// all heads' q, then their k and their v in attn_qkv, and z in attn_gate.
Layout qwen3_next_layout(const Json& config, const std::string& name) {
  if (!name.ends_with(".attn_qkv.weight")) return qwen_vector_layout(config, name);
  const int heads = config["linear_num_key_heads"];
  const std::int64_t hidden = config["hidden_size"];
  const std::int64_t keys = config["linear_key_head_dim"];
  const std::int64_t values =  // of a key head
      config["linear_value_head_dim"].get<std::int64_t>() *
      (config["linear_num_value_heads"].get<int>() / heads);
  const auto stored_row = [=](int row) {
    const std::int64_t head = row / (2 * keys + 2 * values);
    std::int64_t own = row % (2 * keys + 2 * values);
    std::int64_t first = 0;
    for (const std::int64_t width : {keys, keys, values}) {
      if (own < width) return static_cast<int>(first + head * width + own);
      own -= width;
      first += heads * width;
    }
    return static_cast<int>(first + head * values + own);
  };
  return {.stored_row = stored_row,
          .part_shapes = {{heads * (2 * keys + values), hidden}, {heads * values, hidden}}};
}

}  // namespace

void add_qwen35_moe(const File& file, const Fields& own, Json& config) {
  add_qwen35(file, own, config);
  add_qwen35_experts(own, config);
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
  Layout layout = qwen_vector_layout(config, name);
  if (name.ends_with(".ssm_a")) layout.stored_row = heads_from(0, 1);
  for (int head = 0; is(".ssm_out.") && head < values; ++head)
    layout.stored_inputs.push_back(heads_from(0, 1)(head));
  return layout;
}

Modules qwen35_modules() {
  return {{"post_attention_layernorm", "post_attention_norm"},
          {"linear_attn.in_proj_qkvz", "ssm_in"},
          {"linear_attn.in_proj_ba", "ssm_ba"},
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

Architectures qwen35_architectures() {
  return {{"qwen3next",
           "qwen3_next",
           add_qwen3_next,
           qwen3_next_layout,
           qwen35_modules(),
           "",
           {"ssm_in", "attn_qkv", "attn_gate"}},
          {"qwen35", "qwen3_5_text", add_qwen35, qwen35_layout, qwen35_modules()},
          {"qwen35moe", "qwen3_5_moe_text", add_qwen35_moe, qwen35_layout, qwen35_modules()}};
}

}  // namespace forerun::gguf
