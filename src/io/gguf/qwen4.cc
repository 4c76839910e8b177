// Qwen4 in GGUF.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"
#include "io/gguf/qwen35.h"

namespace forerun::gguf {
namespace {

// A file has one n-gram table and one set of hashes, so only one layer can have them.
void add_ngrams(const File& file, const Fields& own, Json& config) {
  const std::vector<double> layers = list_of(file, "ple.layers");
  if (layers.empty()) return;
  const int layer = as_integer(layers[0]).value_or(-1);
  if (layers.size() > 1 || layer < 0 || layer >= config["num_hidden_layers"])
    own.refuse("ple.layers", "a list with the number of one layer");
  if (!own.integer("ple.eos_token_id")) own.refuse("ple.eos_token_id", "a token id");
  const int order = own.count("ple.ngram_size");
  const int heads = own.count("ple.heads_per_ngram");
  config.update({{"ple_layer_ids", Json::array({layer + 1})},
                 {"ngram_size", order},
                 {"heads_per_ngram", heads},
                 {"ple_embed_dim", (order - 1.0) * heads * own.count("embedding_length_per_layer_input")},
                 {"ple_conv_kernel_size", own.count("ple.conv_kernel")},
                 {"eos_token_id", *own.find("ple.eos_token_id")}});
}

void add_qwen4(const File& file, const Fields& own, Json& config) {
  add_qwen35_moe(file, own, config);
  add_ngrams(file, own, config);
  const std::vector<int> ratios = counts_by_layer(file, own, "attention.compress_ratios", 0);
  const int ratio = std::ranges::max(ratios);
  if (std::ranges::any_of(ratios, [&](int own_ratio) { return own_ratio != 0 && own_ratio != ratio; }))
    own.refuse("attention.compress_ratios", "the same in all layers with attention");
  config.update({{"output_gate_type", "sigmoid"},  // as in the published config; GGUF has no key for it
                 {"hc_count", own.count("hyper_connection.count")},
                 {"hc_lowrank", own.count("hyper_connection.low_rank")},
                 {"indexer_n_heads", own.count("attention.indexer.head_count")},
                 {"indexer_head_dim", own.count("attention.indexer.key_length")},
                 {"indexer_budget", own.count("attention.indexer.top_k")},
                 {"indexer_compress_ratio", ratio}});
}

// index_qk_proj has the query heads and then one key.
Layout qwen4_layout(const Json& config, const std::string& name) {
  if (!name.ends_with(".indexer.q_proj.weight")) return qwen35_layout(config, name);
  const std::int64_t hidden = config["hidden_size"];
  const std::int64_t width = config["indexer_head_dim"];
  return {.part_shapes = {{config["indexer_n_heads"].get<int>() * width, hidden}, {width, hidden}}};
}

Modules qwen4_modules() {
  Modules modules = joined(qwen35_modules(), {{"self_attn.indexer.index_qk_proj", "indexer.qk_proj"},
                                              {"self_attn.indexer.q_layernorm", "indexer.q_norm"},
                                              {"self_attn.indexer.k_layernorm", "indexer.k_norm"},
                                              {"ple.key_proj", "ple_key"},
                                              {"ple.value_proj", "ple_value"},
                                              {"ple.norm_key", "ple_norm_key"},
                                              {"ple.norm_query", "ple_norm_query"},
                                              {"ple.norm_conv", "ple_norm_conv"},
                                              {"ple.conv1d", "ple_conv1d"}});
  modules.merge(combined({{"attn_hyper_connection.", "hc_attn_"},
                          {"mlp_hyper_connection.", "hc_ffn_"},
                          {"model.hyper_connection_mixer.", "output_hc_"}},
                         {{"hc_norm", "norm"},
                          {"input_mix_weight_down", "down"},
                          {"input_mix_weight_up", "up"},
                          {"block_inject_weight", "inject"}}));
  return modules;
}

}  // namespace

Architectures qwen4_architectures() {
  return {{.name = "qwen4exp",
           .model_type = "qwen4_exp_text",
           .add_own = add_qwen4,
           .layout_of = qwen4_layout,
           .modules = qwen4_modules(),
           .two_parts = {"indexer.qk_proj", "indexer.q_proj", "indexer.k_proj"},
           .outside_blocks = {{"ple.ple_embedding.ngram_embedding.weight", "per_layer_token_embd.weight"},
                              {"ple.ple_embedding.layer_multipliers", "qwen4exp.ple.layer_multipliers"},
                              {"ple.ple_embedding.ngram_heads_vocab_sizes", "qwen4exp.ple.head_vocab_sizes"}},
           .reads_mtp = false}};
}

}  // namespace forerun::gguf
