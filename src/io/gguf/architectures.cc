#include "io/gguf/architectures.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun::gguf {
namespace {

void add_llama(const File&, const Fields& own, Json& config) {
  if (own.integer("expert_count").value_or(0) != 0)
    own.refuse("expert_count", "0, since Mixtral is not supported from GGUF; use its safetensors");
  if (own.integer("attention.sliding_window").value_or(0) != 0)
    config.update({{"model_type", "mistral"}, {"sliding_window", own.count("attention.sliding_window")}});
}

void add_qwen3_moe(const File&, const Fields& own, Json& config) {
  add_experts(own, config);
  config["moe_intermediate_size"] = own.count("expert_feed_forward_length");
  config["norm_topk_prob"] = own.flag("expert_weights_norm").value_or(true);
}

void add_granite_moe(const File&, const Fields& own, Json& config) {
  add_experts(own, config);
  config["embedding_multiplier"] = own.positive("embedding_scale");
  config["attention_multiplier"] = own.positive("attention.scale");
  config["residual_multiplier"] = own.positive("residual_scale");
  config["logits_scaling"] = own.positive("logit_scale");
}

// GGUF interleaves each head's Q and K rows into RoPE pairs, where Hugging Face stores two halves.
Layout paired_rows(const Json& config, const std::string& name) {
  if (name.find(".attn_q.") == std::string::npos && name.find(".attn_k.") == std::string::npos) return {};
  return {[width = config["head_dim"].get<int>()](int row) {
    const int element = row % width;
    return row - element + element % (width / 2) * 2 + element / (width / 2);
  }};
}

std::vector<Architecture> known_architectures() {
  return {{"llama", "llama", add_llama, paired_rows},
          {"qwen2", "qwen2"},
          {"qwen3", "qwen3"},
          {"qwen3moe", "qwen3_moe", add_qwen3_moe},
          {"granitemoe",
           "granitemoe",
           add_granite_moe,
           paired_rows,
           {{"block_sparse_moe.router.layer", "ffn_gate_inp"},
            {"block_sparse_moe.input_linear", "ffn_gate_up_exps"},
            {"block_sparse_moe.output_linear", "ffn_down_exps"}}},
          qwen35(),
          qwen35_moe(),
          gemma4(),
          gemma4_assistant(),
          gpt_oss()};
}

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

// GGUF stores Llama 3's RoPE scaling as one divisor per frequency, not as its parameters.
std::vector<float> read_divisors(const File& file, const Tensor& tensor, int pairs) {
  if (tensor.type.name != "F32" || tensor.shape != std::vector<std::int64_t>{pairs})
    fail("{}: {} must be {} values in F32; convert the model again", file.name(), kRopeDivisors, pairs);
  std::vector<float> divisors(pairs);
  file.read(tensor, 0, std::as_writable_bytes(std::span(divisors)));
  return divisors;
}

}  // namespace

void add_experts(const Fields& own, Json& config) {
  config["num_local_experts"] = own.count("expert_count");
  config["num_experts_per_tok"] = own.count("expert_used_count");
}

const Architecture& architecture_of(const File& file) {
  static const std::vector<Architecture> known = known_architectures();
  const std::string name = file.metadata().required_text("general.architecture");
  std::vector<std::string_view> supported;
  for (const Architecture& architecture : known) {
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
  Json config{{"model_type", architecture.model_type},
              {"vocab_size", embedding->shape[0]},
              {"hidden_size", hidden},
              {"num_hidden_layers", own.count("block_count")},
              {"num_attention_heads", heads},
              {"head_dim", width},
              {"max_position_embeddings", own.count("context_length")},
              {"rms_norm_eps", own.positive("attention.layer_norm_rms_epsilon")},
              {"rope_parameters", rope_of(own)},
              {"tie_word_embeddings", file.find("output.weight") == nullptr},
              {"attention_bias", file.find("blk.0.attn_q.bias") != nullptr},
              {"mlp_bias", file.find("blk.0.ffn_up.bias") != nullptr}};
  if (const Tensor* divisors = file.find(kRopeDivisors))
    config["rope_parameters"]["divisors"] = read_divisors(file, *divisors, width / 2);
  if (architecture.add_own != nullptr) architecture.add_own(file, own, config);

  // Defaults, for what add_own() has not set.
  if (!config.contains("intermediate_size")) config["intermediate_size"] = own.count("feed_forward_length");
  if (!config.contains("num_key_value_heads"))
    config["num_key_value_heads"] = own.count("attention.head_count_kv", heads);
  const auto require_width = [&](const char* key) {
    if (own.count(key, width) != width) own.refuse(key, fmt::format("{}, the width of a key", width));
  };
  require_width("attention.value_length");
  if (!config.contains("partial_rotary_factor")) require_width("rope.dimension_count");
  return config;
}

}  // namespace forerun::gguf
