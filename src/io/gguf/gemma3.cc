// Gemma 3 in GGUF.
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

void add_gemma3(const File&, const Fields& own, Json& config) {
  // GGUF has no key for query_pre_attn_scalar. It is the head dimension, except in the 27B model.
  constexpr int kLayersOf27B = 62;
  const int width = config["num_hidden_layers"] == kLayersOf27B
                        ? config["hidden_size"].get<int>() / config["num_attention_heads"].get<int>()
                        : config["head_dim"].get<int>();
  add_sliding_window(own, config);
  const int period = config.contains("sliding_window") ? own.count("attention.sliding_window_pattern", 6) : 1;
  config.update({{"query_pre_attn_scalar", width},
                 {"sliding_window_pattern", period},
                 {"rope_local_base_freq", own.positive("rope.freq_base_swa", 10'000)}});
  if (own.number("final_logit_softcapping").value_or(0) != 0)
    config["final_logit_softcapping"] = own.positive("final_logit_softcapping");
}

// GGUF stores the 1 + w by which a norm scales.
Layout gemma3_layout(const Json&, const std::string& name) {
  if (!name.ends_with("norm.weight")) return {};
  return {.original = [](float scale) { return scale - 1; }};
}

}  // namespace

Architectures gemma3_architectures() {
  return {{.name = "gemma3",
           .model_type = "gemma3_text",
           .add_own = add_gemma3,
           .layout_of = gemma3_layout,
           .modules = {{"post_attention_layernorm", "post_attention_norm"},
                       {"pre_feedforward_layernorm", "ffn_norm"},
                       {"post_feedforward_layernorm", "post_ffw_norm"}}}};
}

}  // namespace forerun::gguf
