#include "models/config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "checkpoint/quantization.h"
#include "models/families.h"
#include "ops/speculate/threshold.h"

namespace forerun {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxLength = 1 << 24;

Heads read_heads(const Fields& fields, const Family& family, int hidden) {
  Heads heads;
  heads.queries = size_of(fields, "num_attention_heads", kMaxHeads);
  heads.kv = fields.count("num_key_value_heads", heads.queries);
  if (heads.queries % heads.kv != 0) fields.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  heads.width =
      size_of(fields, "head_dim", 1024, family.head_width != 0 ? family.head_width : hidden / heads.queries);
  if (heads.width % 2 != 0)
    fields.refuse("head_dim", "even (it defaults to hidden_size / num_attention_heads)");
  return heads;
}

void read_ropes(const Fields& fields, int max_positions, ModelConfig& config) {
  config.max_length = kMaxLength;
  for (LayerConfig& layer : config.layers) {
    Rope rope = read_rope(fields, layer.window > 0 ? "sliding_attention" : "full_attention",
                          config.heads_of(layer).width, max_positions, config.rotated_width);
    rope.magnitude *= std::sqrt(config.gains.scores);  // it scales both queries and keys
    layer.rope = static_cast<int>(std::ranges::find(config.ropes, rope) - config.ropes.begin());
    if (layer.rope == std::ssize(config.ropes)) config.ropes.push_back(rope);
    config.max_length = std::min(config.max_length, rope.reach);
  }
}

std::int64_t attention_parameters(const ModelConfig& config, const LayerConfig& layer) {
  const std::int64_t hidden = config.hidden;
  if (layer.is_recurrent) return hidden * (config.recurrent.mixed_floats() + 2 * config.recurrent.values());
  if (const Heads heads = config.heads_of(layer); !config.latent)
    return hidden * ((config.gates_attention ? 3 : 2) * heads.queries + (layer.has_kv ? 2 * heads.kv : 0)) *
           heads.width;
  const MlaShape shape = config.latent->shape;
  const std::int64_t narrow = config.latent->query_rank;
  const std::int64_t queries =
      shape.heads * (shape.plain + shape.rotated) + shape.index_heads * shape.index_width;
  return hidden * (shape.rank + shape.rotated + shape.heads * shape.value + shape.index_width +
                   shape.index_heads + narrow) +
         queries * (narrow > 0 ? narrow : hidden) +
         std::int64_t{shape.rank} * shape.heads * (shape.plain + shape.value);
}

}  // namespace

Heads ModelConfig::heads_of(const LayerConfig& layer) const {
  Heads own = heads;
  if (layer.kv_heads > 0) own.kv = layer.kv_heads;
  if (layer.head_width > 0) own.width = layer.head_width;
  return own;
}

int ModelConfig::expiring_window() const {
  int window = 0;
  for (const LayerConfig& layer : layers) window = std::max(window, layer.expires ? layer.window : 0);
  return window;
}

int ModelConfig::recurrent_layers() const {
  return static_cast<int>(std::ranges::count(layers, true, &LayerConfig::is_recurrent));
}

double ModelConfig::state_bytes() const {
  return recurrent_layers() > 0 ? 4.0 * recurrent_layers() * recurrent.state_floats() : 0;
}

double ModelConfig::cell_bytes(const LayerConfig& layer) const {
  if (layer.is_recurrent) return 0;
  if (latent) return 2.0 * latent->shape.cell_width();
  const Heads own = heads_of(layer);
  return 2.0 * own.kv * (own.is_int8 ? own.width + 4 : 2 * own.width);
}

double ModelConfig::token_bytes() const {
  double bytes = 0;
  for (const LayerConfig& layer : layers) bytes += cell_bytes(layer);
  return bytes;
}

double ModelConfig::lasting_token_bytes() const {
  double bytes = 0;
  for (const LayerConfig& layer : layers) bytes += layer.expires ? 0 : cell_bytes(layer);
  return bytes > 0 ? bytes : token_bytes();
}

std::int64_t ModelConfig::expert_parameters() const {
  return std::int64_t{3} * hidden * experts.inner *
         std::ranges::count(layers, true, &LayerConfig::has_experts);
}

std::int64_t ModelConfig::layer_parameters() const {
  std::int64_t count = experts.routing.top_k * expert_parameters();
  for (const LayerConfig& layer : layers)
    count += attention_parameters(*this, layer) +
             std::int64_t{hidden} *
                 ((layer.has_experts ? experts.routing.experts + 3 * experts.shared_inner : 0) +
                  (!layer.has_experts || experts.is_beside_mlp ? 3 * inner * layer.inner_factor : 0));
  return count;
}

std::string describe(const ModelConfig& config) {
  const auto sliding =
      std::ranges::count_if(config.layers, [](const LayerConfig& layer) { return layer.window > 0; });
  std::string heads = fmt::format("of {} on {} KV heads", config.heads.width, config.heads.kv);
  if (config.latent) heads = fmt::format("on a latent vector of {}", config.latent->shape.rank);
  if (config.latent && config.latent->shape.index_top > 0)
    heads += fmt::format(", of the best {} tokens", config.latent->shape.index_top);
  const Routing& routing = config.experts.routing;
  return fmt::format(
      "{} layers ({} sliding{}), width {}, {} heads {}, RoPE base {}{}", config.layers.size(), sliding,
      config.recurrent_layers() > 0 ? fmt::format(", {} recurrent", config.recurrent_layers()) : "",
      config.hidden, config.heads.queries, heads, config.ropes[0].base,
      config.expert_parameters() > 0 ? fmt::format(", {} of {} experts", routing.top_k, routing.experts)
                                     : "");
}

Json text_config_of(const Json& config) {
  Json merged = config;
  if (const auto nested = config.find("text_config"); nested != config.end() && nested->is_object())
    merged.update(*nested);
  if (config.value("tie_word_embeddings", Json()) == true) merged["tie_word_embeddings"] = true;
  return merged;
}

ModelConfig read_model_config(const Json& config_json, const std::string& source) {
  const Family& family = family_of(Fields(config_json, source + ": "), source);
  Json merged = text_config_of(config_json);
  const Json defaults = parse_json(family.defaults, family.architecture);
  for (const auto& [key, value] : defaults.items()) {
    if (merged.value(key, Json()).is_null()) merged[key] = value;
  }
  const Fields fields(merged, source + ": ");
  const std::string activation = fields.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") fields.refuse("hidden_act", "silu");

  ModelConfig config;
  if (const auto quantization = fields.object("quantization_config"))
    config.widens_bytes = read_quantization(*quantization, source);
  config.announces_mtp = fields.integer("num_nextn_predict_layers").value_or(0) > 0;
  config.vocabulary = size_of(fields, "vocab_size", (1 << kTokenBits) - 1);
  config.hidden = size_of(fields, "hidden_size", 32'768);
  config.inner = size_of(fields, "intermediate_size", kMaxWidth);
  if (family.head_width >= 0) config.heads = read_heads(fields, family, config.hidden);
  config.layers.resize(size_of(fields, "num_hidden_layers", kMaxLayers));
  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", 1e-6));
  config.tied_head = fields.flag("tie_word_embeddings").value_or(false);
  config.is_trainable = family.is_trainable;
  family.read_own(fields, config);
  read_ropes(fields, fields.count("max_position_embeddings", family.max_positions), config);
  if (config.max_length < 2) fields.refuse("max_position_embeddings", "at least 2");
  return config;
}

}  // namespace forerun
