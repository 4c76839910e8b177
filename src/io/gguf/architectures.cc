#include "io/gguf/architectures.h"

#include <fmt/ranges.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun::gguf {
namespace {

void add_nothing(const Fields&, Json&) {}

void add_llama(const Fields& own, Json& config) {
  if (own.integer("expert_count").value_or(0) != 0)
    own.refuse("expert_count", "0, since Mixtral is not supported");
  if (own.integer("attention.sliding_window").value_or(0) != 0)
    config.update({{"model_type", "mistral"}, {"sliding_window", own.count("attention.sliding_window")}});
}

void add_experts(const Fields& own, Json& config) {
  config["num_local_experts"] = own.count("expert_count");
  config["num_experts_per_tok"] = own.count("expert_used_count");
}

void add_qwen3_moe(const Fields& own, Json& config) {
  add_experts(own, config);
  config["moe_intermediate_size"] = own.count("expert_feed_forward_length");
  config["norm_topk_prob"] = own.flag("expert_weights_norm").value_or(true);
}

void add_granite_moe(const Fields& own, Json& config) {
  add_experts(own, config);
  config["embedding_multiplier"] = own.positive("embedding_scale");
  config["attention_multiplier"] = own.positive("attention.scale");
  config["residual_multiplier"] = own.positive("residual_scale");
  config["logits_scaling"] = own.positive("logit_scale");
}

constexpr std::array kArchitectures{
    Architecture{"llama", "llama", true, add_llama},
    Architecture{"qwen2", "qwen2", false, add_nothing},
    Architecture{"qwen3", "qwen3", false, add_nothing},
    Architecture{"qwen3moe", "qwen3_moe", false, add_qwen3_moe},
    Architecture{"granitemoe", "granitemoe", true, add_granite_moe},
};

Json rope_of(const Fields& own) {
  const double factor =
      own.number("rope.scaling.factor").value_or(own.number("rope.scale_linear").value_or(0));
  const std::string type = own.text("rope.scaling.type").value_or(factor != 0 ? "linear" : "none");
  Json rope{{"rope_theta", own.positive("rope.freq_base", 10'000)}};
  if (type == "none") return rope;
  if (type != "linear" && type != "yarn") own.refuse("rope.scaling.type", "none, linear or yarn");
  if (own.number("rope.scaling.attn_factor").value_or(1) != 1) own.refuse("rope.scaling.attn_factor", "1");
  if (own.number("rope.scaling.yarn_log_multiplier").value_or(0) != 0)
    own.refuse("rope.scaling.yarn_log_multiplier", "0");
  rope.update({{"rope_type", type}, {"factor", own.positive("rope.scaling.factor", factor)}});
  for (const auto& [key, stored] : {std::pair{"original_max_position_embeddings", "original_context_length"},
                                    {"attention_factor", "yarn_attn_factor"},
                                    {"beta_fast", "yarn_beta_fast"},
                                    {"beta_slow", "yarn_beta_slow"}}) {
    if (const auto value = own.number(std::string("rope.scaling.") + stored)) rope[key] = *value;
  }
  return rope;
}

// Llama 3's scaling is stored as its result.
std::vector<float> read_divisors(const File& file, const Tensor& tensor, int pairs) {
  if (tensor.type.name != "F32" || tensor.shape != std::vector<std::int64_t>{pairs})
    fail("{}: {} must be {} values in F32; convert the model again", file.name(), kRopeDivisors, pairs);
  std::vector<float> divisors(pairs);
  file.read(tensor, 0, std::as_writable_bytes(std::span(divisors)));
  return divisors;
}

}  // namespace

const Architecture& architecture_of(const File& file) {
  const std::string name = file.metadata().required_text("general.architecture");
  std::vector<std::string_view> supported;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) return architecture;
    supported.push_back(architecture.name);
  }
  fail("{}: the architecture {} is not supported in GGUF; use a model of one of these: {}", file.name(),
       quote(name), fmt::join(supported, ", "));
}

Json config_of(const File& file) {
  const Architecture& architecture = architecture_of(file);
  const std::string prefix = fmt::format("{}.", architecture.name);
  const Fields metadata = file.metadata();
  Json values = Json::object();
  for (const auto& [key, value] : metadata.json().items()) {
    if (key.starts_with(prefix)) values[key.substr(prefix.size())] = value;
  }
  const Fields own(values, fmt::format("{}: {}", file.name(), prefix));

  const Tensor* embedding = file.find("token_embd.weight");
  if (embedding == nullptr)
    fail("{} has no token_embd.weight; name a whole model, not an adapter or a vocabulary", file.name());
  const int hidden = own.count("embedding_length");
  const int heads = own.count("attention.head_count");
  const int width = own.count("attention.key_length", hidden / heads);
  for (const char* key : {"attention.value_length", "rope.dimension_count"}) {
    if (own.count(key, width) != width) own.refuse(key, fmt::format("{}, the width of a key", width));
  }
  Json config{{"model_type", architecture.model_type},
              {"vocab_size", embedding->shape[0]},
              {"hidden_size", hidden},
              {"intermediate_size", own.count("feed_forward_length")},
              {"num_hidden_layers", own.count("block_count")},
              {"num_attention_heads", heads},
              {"num_key_value_heads", own.count("attention.head_count_kv", heads)},
              {"head_dim", width},
              {"max_position_embeddings", own.count("context_length")},
              {"rms_norm_eps", own.positive("attention.layer_norm_rms_epsilon")},
              {"rope_parameters", rope_of(own)},
              {"tie_word_embeddings", file.find("output.weight") == nullptr},
              {"attention_bias", file.find("blk.0.attn_q.bias") != nullptr},
              {"mlp_bias", file.find("blk.0.ffn_up.bias") != nullptr}};
  if (const Tensor* divisors = file.find(kRopeDivisors))
    config["rope_parameters"]["divisors"] = read_divisors(file, *divisors, width / 2);
  architecture.add_own(own, config);
  return config;
}

}  // namespace forerun::gguf
