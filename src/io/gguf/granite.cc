// Granite in GGUF. A model is granitehybrid only if it has Mamba-2 layers; otherwise it is granite or
// granitemoe.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/mamba2.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

void add_granite_mamba(const File& file, const Fields& own, Json& config) {
  const int hidden = config["hidden_size"];
  if (own.count("ssm.inner_size") % hidden != 0)
    own.refuse("ssm.inner_size", "a multiple of embedding_length");
  config.update({{"mamba_expand", own.count("ssm.inner_size") / hidden},
                 {"mamba_n_heads", own.count("ssm.time_step_rank")},
                 {"mamba_n_groups", own.count("ssm.group_count")},
                 {"mamba_d_state", own.count("ssm.state_size")},
                 {"mamba_d_conv", own.count("ssm.conv_kernel")},
                 {"mamba_conv_bias", has_tensor_ending(file, ".ssm_conv1d.bias")},
                 {"mamba_proj_bias", has_tensor_ending(file, ".ssm_in.bias")}});
}

void add_granite(const File& file, const Fields& own, Json& config) {
  config.update({{"embedding_multiplier", own.positive("embedding_scale")},
                 {"attention_multiplier", own.positive("attention.scale")},
                 {"residual_multiplier", own.positive("residual_scale")},
                 {"logits_scaling", own.positive("logit_scale")},
                 {"num_local_experts", 0}});
  const bool has_experts = own.integer("expert_count").value_or(0) != 0;
  if (has_experts) add_experts(own, config);
  const bool has_shared = own.integer("expert_shared_feed_forward_length").value_or(0) != 0;
  if (has_experts && !has_shared) return;

  const bool rotates =
      own.flag("rope.scaling.finetuned").value_or(true);  // Granite uses this key as a switch
  config.update({{"model_type", "granitemoehybrid"},
                 {"position_embedding_type", rotates ? "rope" : "nope"},
                 {"shared_intermediate_size",
                  own.count(has_shared ? "expert_shared_feed_forward_length" : "feed_forward_length")}});
  add_hybrid_layers(file, own, "mamba", config);
  if (std::ranges::count(config["layer_types"], Json("mamba")) > 0) add_granite_mamba(file, own, config);
}

Layout granite_layout(const Json& config, const std::string& name) {
  return name.find(".ssm_") != std::string::npos ? mamba2_layout(config, name) : paired_rows(config, name);
}

}  // namespace

Architectures granite_architectures() {
  const Modules modules =
      joined(mamba2_modules("mamba."), {{"block_sparse_moe.router.layer", "ffn_gate_inp"},
                                        {"block_sparse_moe.input_linear", "ffn_gate_up_exps"},
                                        {"block_sparse_moe.output_linear", "ffn_down_exps"},
                                        {"shared_mlp.input_linear", "ffn_gate_up_shexp"},
                                        {"shared_mlp.output_linear", "ffn_down_shexp"}});
  const Modules dense{{"shared_mlp.input_linear", "ffn_gate_up"}, {"shared_mlp.output_linear", "ffn_down"}};
  Architectures all;
  for (const char* name : {"granite", "granitemoe", "granitehybrid"})
    all.push_back({.name = name,
                   .model_type = "granitemoe",
                   .add_own = add_granite,
                   .layout_of = granite_layout,
                   .modules = modules,
                   .dense_modules = dense});
  return all;
}

}  // namespace forerun::gguf
