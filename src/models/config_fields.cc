#include "models/config_fields.h"

#include <nlohmann/json.hpp>

namespace forerun {

ConfigFields::ConfigFields(Json config, const std::string& source)
    : ConfigFields(std::make_shared<const Json>(std::move(config)), source) {}

ConfigFields ConfigFields::with_defaults(const char* defaults) const {
  Json merged = json();
  const Json values = Json::parse(defaults);
  for (const auto& [key, value] : values.items()) {
    if (find(key) == nullptr) merged[key] = value;
  }
  return {std::move(merged), source_};
}

int read_size(const Fields& fields, const char* key, int limit, std::optional<int> otherwise) {
  const int value = fields.count(key, otherwise);
  if (value > limit) fields.refuse(key, fmt::format("at most {}", limit));
  return value;
}

DecoderConfig read_decoder_config(const ConfigFields& fields) {
  constexpr int kMaxLayers = 1024;
  const std::string activation = fields.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") fields.refuse("hidden_act", "silu");
  DecoderConfig c;
  if (const auto quantization = fields.object("quantization_config"))
    c.widens_bytes = read_quantization(*quantization, fields.source()).widens_bytes;
  c.announces_mtp = fields.integer("num_nextn_predict_layers").value_or(0) > 0;
  c.vocabulary = read_size(fields, "vocab_size", (1 << kTokenBits) - 1);
  c.hidden = read_size(fields, "hidden_size", 32'768);
  c.intermediate = read_size(fields, "intermediate_size", kMaxWidth);
  c.num_layers = read_size(fields, "num_hidden_layers", kMaxLayers);
  c.norm = {c.hidden, static_cast<float>(fields.positive("rms_norm_eps", 1e-6))};
  c.tied_head = fields.flag("tie_word_embeddings").value_or(false);
  c.max_length = fields.count("max_position_embeddings");
  return c;
}

Heads read_heads(const Fields& fields, const DecoderConfig& decoder) {
  Heads heads;
  heads.queries = read_size(fields, "num_attention_heads", kMaxHeads);
  heads.kv = fields.count("num_key_value_heads", heads.queries);
  if (heads.queries % heads.kv != 0) fields.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  heads.head_dim = read_size(fields, "head_dim", 1024, decoder.hidden / heads.queries);
  if (heads.head_dim % 2 != 0)
    fields.refuse("head_dim", "even (it defaults to hidden_size / num_attention_heads)");
  return heads;
}

Rope read_layer_rope(const Fields& fields, int window, int head_dim, int rotary_dim) {
  return read_rope(fields, window > 0 ? "sliding_attention" : "full_attention", head_dim,
                   fields.count("max_position_embeddings"), rotary_dim);
}

GqaConfig read_gqa(const Fields& fields, const DecoderConfig& decoder, int window) {
  const Heads heads = read_heads(fields, decoder);
  return {decoder.hidden, heads, read_layer_rope(fields, window, heads.head_dim), window};
}

void read_attention_bias(const Fields& fields, GqaConfig& attention) {
  attention.qkv_bias = attention.output_bias = fields.flag("attention_bias").value_or(false);
}

Routing read_routing(const Fields& fields, const char* key) {
  const int experts = read_size(fields, key, kMaxExperts);
  return {experts, read_size(fields, "num_experts_per_tok", std::min(experts, 64))};
}

std::vector<bool> read_layer_types(const Fields& fields, int layers, const char* type, int period) {
  const Json* types = fields.find("layer_types");
  std::vector<bool> has_type(layers);
  for (std::size_t i = 0; i < has_type.size(); ++i) {
    if (types != nullptr && (!types->is_array() || types->size() != has_type.size() ||
                             ((*types)[i] != type && (*types)[i] != "full_attention")))
      fields.refuse("layer_types", fmt::format("a list with {} or full_attention for each layer", type));
    has_type[i] = types != nullptr ? (*types)[i] == type : (i + 1) % period != 0;
  }
  return has_type;
}

}  // namespace forerun
