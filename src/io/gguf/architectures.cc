#include "io/gguf/architectures.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

Architectures known_architectures() {
  Architectures known;
  for (const auto family :
       {llama_architectures, granite_architectures, deepseek_architectures, deepseek4_architectures,
        qwen35_architectures, qwen4_architectures, nemotron_architectures, lfm2_architectures,
        gemma3_architectures, gemma4_architectures, gpt_oss_architectures}) {
    for (Architecture& architecture : family()) known.push_back(std::move(architecture));
  }
  return known;
}

Json rope_of(const Fields& own) {
  const double factor =
      own.number("rope.scaling.factor").value_or(own.number("rope.scale_linear").value_or(0));
  const std::string type = own.text("rope.scaling.type").value_or(factor != 0 ? "linear" : "none");
  Json rope{{"rope_theta", own.positive("rope.freq_base", 10'000)}};
  if (type == "none") return rope;
  if (type != "linear" && type != "yarn") own.refuse("rope.scaling.type", "none, linear or yarn");
  rope.update({{"rope_type", type}, {"factor", own.positive("rope.scaling.factor", factor)}});
  for (const auto& [key, stored] : {std::pair{"original_max_position_embeddings", "original_context_length"},
                                    {"attention_factor", "yarn_attn_factor"},
                                    {"beta_fast", "yarn_beta_fast"},
                                    {"beta_slow", "yarn_beta_slow"}}) {
    if (const auto value = own.number(std::string("rope.scaling.") + stored)) rope[key] = *value;
  }
  if (const auto truncate = own.flag("rope.scaling.yarn_truncate")) rope["truncate"] = *truncate;
  return rope;
}

// The converter follows the config's spelling, so Nemotron's RMS norms may have LayerNorm's key.
double norm_epsilon_of(const Fields& own) {
  return own.positive("attention.layer_norm_rms_epsilon", own.number("attention.layer_norm_epsilon"));
}

// Refuses the keys that would change attention, unless the architecture has turned them into config fields.
void check_unread_keys(const Fields& own, const Json& config) {
  if (own.flag("attention.causal") == false)
    own.refuse("attention.causal", "true, since decoders run causally");
  const Json& rope = config["rope_parameters"];
  if (!rope.contains("long_factor") && own.number("rope.scaling.attn_factor").value_or(1) != 1)
    own.refuse("rope.scaling.attn_factor", "1");
  for (const auto& [field, key] : {std::pair{"mscale_all_dim", "rope.scaling.yarn_log_multiplier"},
                                   {"llama_4_scaling_beta", "attention.temperature_scale"}}) {
    if (!rope.contains(field) && own.number(key).value_or(0) != 0) own.refuse(key, "0");
  }
  const int width = own.count("attention.key_length", config["head_dim"].get<int>());
  const auto require_width = [&](const char* key) {
    if (own.count(key, width) != width) own.refuse(key, fmt::format("{}, the width of a key", width));
  };
  if (!config.contains("v_head_dim")) require_width("attention.value_length");
  if (!config.contains("partial_rotary_factor") && !config.contains("qk_rope_head_dim"))
    require_width("rope.dimension_count");
}

}  // namespace

const Architecture& architecture_of(const File& file) {
  static const Architectures known = known_architectures();
  const std::string name = file.metadata().required_text("general.architecture");
  for (const Architecture& architecture : known) {
    if (architecture.name == name) return architecture;
  }
  fail("the architecture {} is not supported in GGUF ({}); docs/models.md lists those that are", quote(name),
       file.name());
}

Json config_of(const File& file) {
  constexpr int kMaxBlocks = 1024;  // checked here, since architectures make lists of that length
  const Architecture& architecture = architecture_of(file);
  const std::string prefix = fmt::format("{}.", architecture.name);
  const Json values = metadata_under(file, prefix);
  const Fields own(values, fmt::format("{}: {}", file.name(), prefix));

  const Tensor* embedding = file.find("token_embd.weight");
  if (embedding == nullptr)
    fail("{} has no token_embd.weight; name a whole model, not an adapter or a vocabulary", file.name());
  if (own.count("block_count") > kMaxBlocks) own.refuse("block_count", fmt::format("at most {}", kMaxBlocks));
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
              {"rms_norm_eps", norm_epsilon_of(own)},
              {"rope_parameters", rope_of(own)},
              {"tie_word_embeddings", file.find("output.weight") == nullptr},
              {"attention_bias", has_tensor_ending(file, ".attn_q.bias")},
              {"mlp_bias", has_tensor_ending(file, ".ffn_up.bias")}};
  if (const int pooling = own.integer("pooling_type").value_or(0); pooling > 0)
    config["pooling_type"] = pooling;
  // GGUF stores Llama 3's RoPE scaling as one divisor per frequency, not as its parameters.
  if (file.find(kRopeDivisors) != nullptr)
    config["rope_parameters"]["divisors"] = read_divisors(file, kRopeDivisors, width / 2);
  if (architecture.add_own != nullptr) architecture.add_own(file, own, config);

  // Defaults, for what add_own() has not set.
  if (!config.contains("intermediate_size")) config["intermediate_size"] = own.count("feed_forward_length");
  if (!config.contains("num_key_value_heads"))
    config["num_key_value_heads"] = own.count("attention.head_count_kv", heads);
  if (!architecture.reads_mtp) config.erase("num_nextn_predict_layers");
  check_unread_keys(own, config);
  return config;
}

}  // namespace forerun::gguf
