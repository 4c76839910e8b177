// gpt-oss in GGUF.
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

void add_gpt_oss(const File&, const Fields& own, Json& config) {
  if (own.count("attention.sliding_window_pattern", 2) != 2)
    own.refuse("attention.sliding_window_pattern", "2");
  add_experts(own, config);
  config["intermediate_size"] = own.count("expert_feed_forward_length");
  config["sliding_window"] = own.count("attention.sliding_window");
  config["rope_parameters"].emplace("truncate",
                                    false);  // as in the published config; most files lack the key
  config["has_plain_experts"] = true;
}

}  // namespace

Architectures gpt_oss_architectures() {
  return {{.name = "gpt-oss",
           .model_type = "gpt_oss",
           .add_own = add_gpt_oss,
           .modules = {{"post_attention_layernorm", "post_attention_norm"},
                       {"self_attn.sinks", "attn_sinks.weight"},
                       {"mlp.router", "ffn_gate_inp"},
                       {"mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"},
                       {"mlp.experts.down_proj_bias", "ffn_down_exps.bias"}}}};
}

}  // namespace forerun::gguf
