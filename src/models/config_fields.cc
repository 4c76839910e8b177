#include "models/config_fields.h"

#include <fmt/ranges.h>

#include <algorithm>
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

ConfigFields ConfigFields::with_alias(const char* usual, const char* key) const {
  Json merged = json();
  if (const Json* value = find(key)) merged[usual] = *value;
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
  c.hidden = read_size(fields, "hidden_size", kMaxHidden);
  c.intermediate = read_size(fields, "intermediate_size", kMaxWidth);
  c.num_layers = read_size(fields, "num_hidden_layers", kMaxLayers);
  c.norm = {c.hidden, static_cast<float>(fields.positive("rms_norm_eps", 1e-6))};
  c.tied_head = fields.flag("tie_word_embeddings").value_or(false);
  c.max_length = fields.count("max_position_embeddings");
  return c;
}

int read_streams(const Fields& fields, const char* key, int hidden) {
  const int streams = read_size(fields, key, std::min(kMaxStreams, kMaxHidden / hidden), kMaxStreams);
  if (streams < 2) fields.refuse(key, "at least 2");
  return streams;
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

GqaConfig read_partial_gqa(const Fields& fields, const DecoderConfig& decoder, double share, int window) {
  GqaConfig c{.hidden = decoder.hidden, .heads = read_heads(fields, decoder), .window = window};
  c.rotary_dim = static_cast<int>(c.heads.head_dim *
                                  std::clamp(partial_rotary_factor(fields).value_or(share), 0.0, 2.0));
  if (c.rotary_dim < 2 || c.rotary_dim > c.heads.head_dim || c.rotary_dim % 2 != 0)
    fields.refuse("partial_rotary_factor", "a share of head_dim that is an even number of elements");
  c.rope = read_layer_rope(fields, window, c.heads.head_dim, c.rotary_dim);
  return c;
}

void read_attention_bias(const Fields& fields, GqaConfig& attention) {
  attention.qkv_bias = attention.output_bias = fields.flag("attention_bias").value_or(false);
}

Routing read_routing(const Fields& fields, const char* key) {
  const int experts = read_size(fields, key, kMaxExperts);
  return {experts, read_size(fields, "num_experts_per_tok", std::min(experts, 64))};
}

void read_expert_groups(const Fields& fields, Routing& routing) {
  routing.groups = read_size(fields, "n_group", kMaxExpertGroups, 8);
  routing.kept_groups = read_size(fields, "topk_group", routing.groups, 4);
  if (routing.experts % routing.groups != 0 || routing.experts / routing.groups < routing.group_best)
    fields.refuse("n_group", fmt::format("a divisor of n_routed_experts that leaves at least {} in a group",
                                         routing.group_best));
  if (routing.experts / routing.groups * routing.kept_groups < routing.top_k)
    fields.refuse("topk_group", "enough groups to hold num_experts_per_tok");
}

Routing read_sigmoid_routing(const Fields& fields) {
  if (fields.text("scoring_func").value_or("sigmoid") != "sigmoid") fields.refuse("scoring_func", "sigmoid");
  if (fields.text("topk_method").value_or("noaux_tc") != "noaux_tc") fields.refuse("topk_method", "noaux_tc");
  Routing routing = read_routing(fields, "n_routed_experts");
  routing.scoring = Scoring::kSigmoid;
  routing.normalizes = fields.flag("norm_topk_prob").value_or(true);
  routing.scale = static_cast<float>(fields.positive("routed_scaling_factor", 1));
  routing.group_best = 2;
  read_expert_groups(fields, routing);
  return routing;
}

Mamba2Config read_mamba2(const Fields& fields, const DecoderConfig& decoder, const MambaKeys& keys,
                         int head_dim) {
  Mamba2Config c{
      .hidden = decoder.hidden,
      .shape = {read_size(fields, keys.groups, kMaxHeads), read_size(fields, keys.heads, kMaxHeads),
                read_size(fields, keys.state, kMaxDeltaKeyDim), head_dim,
                read_size(fields, keys.taps, kMaxTaps, 4), true},
      .norm_epsilon = decoder.norm.epsilon,
      .conv_bias = fields.flag(keys.conv_bias).value_or(true),
      .projection_bias = fields.flag(keys.projection_bias).value_or(false)};
  if (c.shape.value_heads % c.shape.key_heads != 0)
    fields.refuse(keys.groups, fmt::format("a divisor of {}", keys.heads));
  if (c.shape.taps < 2) fields.refuse(keys.taps, "at least 2");
  const Json* limits = fields.find("time_step_limit");
  if (limits == nullptr) return c;
  if (!limits->is_array() || limits->size() != 2 || !limits->front().is_number())
    fields.refuse("time_step_limit", "a list of two numbers");
  c.least_step = limits->front().get<float>();
  if (limits->back().is_number())
    c.most_step = limits->back().get<float>();  // JSON has no number for infinity
  return c;
}

std::vector<std::string> read_layer_list(const Fields& fields, const char* key, int layers,
                                         const std::vector<std::string>& allowed) {
  const Json* list = fields.find(key);
  if (list == nullptr) return {};
  const auto is_allowed = [&](const Json& entry) {
    return entry.is_string() && std::ranges::count(allowed, entry.get<std::string>()) > 0;
  };
  if (!list->is_array() || std::ssize(*list) != layers || !std::ranges::all_of(*list, is_allowed))
    fields.refuse(key, fmt::format("a list with {} for each layer", fmt::join(allowed, " or ")));
  return list->get<std::vector<std::string>>();
}

std::vector<bool> read_layer_types(const Fields& fields, int layers, const char* type, int period) {
  const std::vector<std::string> types =
      read_layer_list(fields, "layer_types", layers, {type, "full_attention"});
  std::vector<bool> has_type(layers);
  for (int i = 0; i < layers; ++i) has_type[i] = !types.empty() ? types[i] == type : (i + 1) % period != 0;
  return has_type;
}

}  // namespace forerun
