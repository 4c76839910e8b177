#include "io/gguf/metadata.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/gguf/architectures.h"

namespace forerun::gguf {

Json metadata_under(const File& file, const std::string& prefix) {
  const Fields metadata = file.metadata();
  Json values = Json::object();
  for (const auto& [key, value] : metadata.json().items()) {
    if (key.starts_with(prefix)) values[key.substr(prefix.size())] = value;
  }
  return values;
}

std::vector<double> list_of(const File& file, const std::string& key) {
  return file.numbers(fmt::format("{}.{}", architecture_of(file).name, key));
}

std::vector<int> counts_by_layer(const File& file, const Fields& own, const std::string& key, int least) {
  const int layers = own.count("block_count");
  const Json* stored = own.find(key);
  if (stored == nullptr || !stored->is_array()) return std::vector(layers, own.count(key));
  std::vector<int> counts;
  for (const double count : list_of(file, key)) counts.push_back(as_integer(count).value_or(-1));
  if (std::ssize(counts) != layers || std::ranges::min(counts) < least)
    own.refuse(key, least > 0 ? "a whole number above 0 for each layer" : "a whole number for each layer");
  return counts;
}

bool has_tensor_ending(const File& file, std::string_view ending) {
  return std::ranges::any_of(file.tensors(),
                             [&](const auto& entry) { return entry.first.ends_with(ending); });
}

std::vector<float> read_divisors(const File& file, const std::string& name, int pairs) {
  const Tensor* tensor = file.find(name);
  if (tensor == nullptr || tensor->type.name != "F32" || tensor->shape != std::vector<std::int64_t>{pairs})
    fail("{}: {} must be {} values in F32; convert the model again", file.name(), name, pairs);
  std::vector<float> divisors(pairs);
  file.read(*tensor, 0, std::as_writable_bytes(std::span(divisors)));
  return divisors;
}

void require_gating(const Fields& own, Gating gating) {
  if (own.integer("expert_gating_func").value_or(gating) != gating)
    own.refuse("expert_gating_func", fmt::format("{} for this model", static_cast<int>(gating)));
}

void add_experts(const Fields& own, Json& config) {
  config["num_local_experts"] = own.count("expert_count");
  config["num_experts_per_tok"] = own.count("expert_used_count");
}

void add_routed_experts(const Fields& own, Json& config) {
  const int groups = std::max(own.integer("expert_group_count").value_or(1), 1);
  config.update({{"n_routed_experts", own.count("expert_count")},
                 {"num_experts_per_tok", own.count("expert_used_count")},
                 {"moe_intermediate_size", own.count("expert_feed_forward_length")},
                 {"n_group", groups},
                 {"topk_group", groups > 1 ? own.count("expert_group_used_count") : 1},
                 {"norm_topk_prob", own.flag("expert_weights_norm").value_or(false)},
                 {"routed_scaling_factor", own.positive("expert_weights_scale", 1)}});
}

void add_indexer(const Fields& own, Json& config) {
  config.update({{"index_n_heads", own.count("attention.indexer.head_count")},
                 {"index_head_dim", own.count("attention.indexer.key_length")},
                 {"index_topk", own.count("attention.indexer.top_k")}});
}

void add_mtp_layers(const Fields& own, Json& config) {
  const int blocks = own.count("block_count");
  const int mtp = own.integer("nextn_predict_layers").value_or(0);
  if (mtp < 0 || mtp >= blocks) own.refuse("nextn_predict_layers", "from 0 to one less than block_count");
  config.update({{"num_hidden_layers", blocks - mtp}, {"num_nextn_predict_layers", mtp}});
}

void add_partial_rope(const Fields& own, Json& config) {
  const int width = config["head_dim"];
  // The 0.5 keeps the count exact when the factor is multiplied back and truncated.
  config["partial_rotary_factor"] = (own.count("rope.dimension_count", width) + 0.5) / width;
}

void add_rope_sections(const File& file, const Fields& own, Json& config) {
  const char* key = "rope.dimension_sections";
  if (own.find(key) == nullptr) return;
  std::vector<int> sections;
  for (const double count : list_of(file, key)) sections.push_back(as_integer(count).value_or(-1));
  if (sections.size() == 4 && sections.back() == 0) sections.pop_back();
  if (sections.size() != 3 || std::ranges::min(sections) < 0) own.refuse(key, "three whole numbers and a 0");
  config["rope_parameters"]["mrope_section"] = sections;
}

void add_sliding_window(const Fields& own, Json& config) {
  if (own.integer("attention.sliding_window").value_or(0) != 0)
    config["sliding_window"] = own.count("attention.sliding_window");
}

void add_hybrid_layers(const File& file, const Fields& own, const char* other, Json& config) {
  const std::vector<int> kv_heads = counts_by_layer(file, own, "attention.head_count_kv", 0);
  for (const int heads : kv_heads) config["layer_types"].push_back(heads == 0 ? other : "full_attention");
  config["num_key_value_heads"] = std::max(std::ranges::max(kv_heads), 1);
}

}  // namespace forerun::gguf
