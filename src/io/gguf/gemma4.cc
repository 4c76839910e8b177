// Gemma 4 in GGUF.
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

// Full-attention layers rotate only their first RoPE pairs. GGUF gives the other pairs huge divisors.
Json gemma4_ropes(const File& file, const Fields& own, Json full) {
  const auto divisors = full.value("divisors", std::vector<float>());
  const auto unrotated = std::ranges::find_if(divisors, [](float divisor) { return divisor != 1; });
  if (divisors.empty() ||
      !std::all_of(unrotated, divisors.end(), [](float divisor) { return divisor > 1e20F; }))
    fail("{}: {} must have ones and then only huge values; convert the model again", file.name(),
         kRopeDivisors);
  if (full.contains("rope_type")) own.refuse("rope.scaling.type", "none");
  full.erase("divisors");
  const double rotated = static_cast<double>(unrotated - divisors.begin()) + 0.5;  // survives truncation
  full.update({{"rope_type", "proportional"},
               {"partial_rotary_factor", rotated / static_cast<double>(divisors.size())}});
  return {{"full_attention", full},
          {"sliding_attention", {{"rope_theta", own.positive("rope.freq_base_swa", 10'000)}}}};
}

void add_gemma4_layers(const File& file, const Fields& own, Json& config) {
  const std::vector<double> is_sliding = list_of(file, "attention.sliding_window_pattern");
  if (std::ssize(is_sliding) != own.count("block_count") || is_sliding.back() != 0)
    own.refuse("attention.sliding_window_pattern", "a flag for each layer, and false for the last");
  const int full_width = config["head_dim"];
  const int width = own.count("attention.key_length_swa");
  for (const char* key : {"attention.value_length_swa", "rope.dimension_count_swa"}) {
    if (own.count(key, width) != width) own.refuse(key, fmt::format("{}, the width of a key", width));
  }
  const std::vector<int> kv_heads = counts_by_layer(file, own, "attention.head_count_kv");
  const std::vector<int> intermediate = counts_by_layer(file, own, "feed_forward_length");
  for (std::size_t i = 0; i < is_sliding.size(); ++i) {
    config["layer_types"].push_back(is_sliding[i] != 0 ? "sliding_attention" : "full_attention");
    config["per_layer_config"][std::to_string(i)] = {{"head_dim", is_sliding[i] != 0 ? width : full_width},
                                                     {"num_key_value_heads", kv_heads[i]}};
  }
  const auto first_full = std::ranges::find(is_sliding, 0.0) - is_sliding.begin();
  config.update({{"head_dim", width},
                 {"num_key_value_heads", kv_heads[0]},
                 {"intermediate_size", intermediate[0]},
                 {"use_double_wide_mlp", intermediate.back() != intermediate[0]},
                 {"sliding_window", own.count("attention.sliding_window")},
                 {"attention_k_eq_v", file.find(fmt::format("blk.{}.attn_v.weight", first_full)) == nullptr},
                 {"num_kv_shared_layers", own.integer("attention.shared_kv_layers").value_or(0)},
                 {"hidden_size_per_layer_input", own.integer("embedding_length_per_layer_input").value_or(0)},
                 {"vocab_size_per_layer_input", config["vocab_size"]},
                 {"rope_parameters", gemma4_ropes(file, own, config["rope_parameters"])}});
}

void add_gemma4_assistant(const File& file, const Fields& own, Json& config) {
  add_gemma4_layers(file, own, config);
  config.update({{"backbone_hidden_size", own.count("embedding_length_out")},
                 {"num_kv_shared_layers", config["num_hidden_layers"]}});
}

void add_gemma4(const File& file, const Fields& own, Json& config) {
  add_gemma4_layers(file, own, config);
  config["final_logit_softcapping"] = own.positive("final_logit_softcapping");
  // GGUF has no key for this. Only E2B and E4B, which have per-layer inputs, read an image causally.
  if (config["hidden_size_per_layer_input"] == 0) config["use_bidirectional_attention"] = "vision";
  if (own.integer("expert_count").value_or(0) == 0) return;
  config.update({{"enable_moe_block", true},
                 {"num_experts", own.count("expert_count")},
                 {"top_k_experts", own.count("expert_used_count")},
                 {"moe_intermediate_size", own.count("expert_feed_forward_length")}});
}

Architecture gemma4() {
  return {.name = "gemma4",
          .model_type = "gemma4_text",
          .add_own = add_gemma4,
          .modules = {{"post_attention_layernorm", "post_attention_norm"},
                      {"pre_feedforward_layernorm", "ffn_norm"},
                      {"post_feedforward_layernorm", "post_ffw_norm"},
                      {"layer_scalar", "layer_output_scale.weight"},
                      {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
                      {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
                      {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
                      {"router.proj", "ffn_gate_inp"},
                      {"router.scale", "ffn_gate_inp.scale"},
                      {"router.per_expert_scale", "ffn_down_exps.scale"},
                      {"experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                      {"experts.down_proj", "ffn_down_exps.weight"},
                      {"model.embed_tokens_per_layer", "per_layer_token_embd"},
                      {"model.per_layer_model_projection", "per_layer_model_proj"},
                      {"model.per_layer_projection_norm", "per_layer_proj_norm"},
                      {"per_layer_input_gate", "inp_gate"},
                      {"per_layer_projection", "proj"},
                      {"post_per_layer_input_norm", "post_norm"}}};
}

// The assistant's GGUF metadata does not say how many token clusters to score, so all tokens are scored.
Architecture gemma4_assistant() {
  Modules modules = gemma4().modules;
  modules.insert({{"pre_projection", "nextn.pre_projection"}, {"post_projection", "nextn.post_projection"}});
  return {"gemma4-assistant", "gemma4_text", add_gemma4_assistant, nullptr, modules, "masked_embd_"};
}

}  // namespace

Architectures gemma4_architectures() { return {gemma4(), gemma4_assistant()}; }

}  // namespace forerun::gguf
