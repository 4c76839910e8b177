#include "model/config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "step/threshold.h"

namespace forerun {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxHeads = 1024;
constexpr int kMaxLayers = 1024;
constexpr int kMaxLength = 1 << 24;

// What sets a family apart. The defaults are those of its config class in `transformers`.
struct Family {
  const char* architecture;
  const char* model_type;
  int max_positions;
  int head_width;  // 0: hidden_size / num_attention_heads
  void (*read_own)(const Fields& fields, ModelConfig& config);
};

int window_of(const Fields& fields) {
  return fields.is_null("sliding_window") ? 0 : fields.count("sliding_window", 4096);
}

void read_attention_bias(const Fields& fields, ModelConfig& config) {
  config.qkv_bias = config.output_bias = fields.flag("attention_bias").value_or(false);
}

void read_qwen_windows(const Fields& fields, ModelConfig& config) {
  const int window = fields.flag("use_sliding_window").value_or(false) ? window_of(fields) : 0;
  const Json* types = fields.find("layer_types");
  if (types != nullptr && (!types->is_array() || types->size() != config.layers.size())) {
    fields.refuse("layer_types", "a list with num_hidden_layers entries");
  }
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    const bool slides = types != nullptr ? (*types)[layer] != "full_attention"
                                         : layer >= fields.integer("max_window_layers").value_or(28);
    if (types != nullptr && slides && ((*types)[layer] != "sliding_attention" || window == 0)) {
      fields.refuse("layer_types",
                    "full_attention, or sliding_attention with use_sliding_window, in every entry");
    }
    config.layers[layer].window = slides ? window : 0;
  }
}

constexpr std::array kFamilies{
    Family{"LlamaForCausalLM", "llama", 2048, 0,
           [](const Fields& fields, ModelConfig& config) {
             read_attention_bias(fields, config);
             config.mlp_bias = fields.flag("mlp_bias").value_or(false);
           }},
    Family{"MistralForCausalLM", "mistral", 131072, 0,
           [](const Fields& fields, ModelConfig& config) {
             if (fields.find("layer_types") != nullptr)
               fields.refuse("layer_types", "absent for this architecture");
             for (LayerConfig& layer : config.layers) layer.window = window_of(fields);
           }},
    Family{"Qwen2ForCausalLM", "qwen2", 32768, 0,
           [](const Fields& fields, ModelConfig& config) {
             config.qkv_bias = true;
             read_qwen_windows(fields, config);
           }},
    Family{"Qwen3ForCausalLM", "qwen3", 32768, 128,
           [](const Fields& fields, ModelConfig& config) {
             config.head_norms = true;
             read_attention_bias(fields, config);
             read_qwen_windows(fields, config);
           }},
};

const Family& family_of(const Fields& fields, const std::string& source) {
  const Json* listed = fields.find("architectures");
  const Json* architecture =
      listed != nullptr && listed->is_array() && !listed->empty() ? &listed->front() : listed;
  const Json* type = fields.find("model_type");
  if (architecture == nullptr && type == nullptr)
    fields.refuse("architectures", "a list such as [\"LlamaForCausalLM\"]");
  std::string supported;
  for (const Family& family : kFamilies) {
    if (architecture != nullptr ? *architecture == family.architecture : *type == family.model_type) {
      if (type != nullptr && *type != family.model_type) {
        fields.refuse("model_type",
                      fmt::format("\"{}\" for the architecture {}", family.model_type, family.architecture));
      }
      return family;
    }
    supported += fmt::format("{}{}", supported.empty() ? "" : ", ", family.architecture);
  }
  fail("{}: the architecture {} is not supported; use a model of one of these: {}", source,
       quote(architecture != nullptr ? *architecture : *type), supported);
}

int size_of(const Fields& fields, const char* key, int limit, std::optional<int> otherwise = {}) {
  const int value = fields.count(key, otherwise);
  if (value > limit) fields.refuse(key, fmt::format("at most {}", limit));
  return value;
}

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
    const Rope rope = read_rope(fields, layer.window > 0 ? "sliding_attention" : "full_attention",
                                config.heads.width, max_positions);
    layer.rope = static_cast<int>(std::ranges::find(config.ropes, rope) - config.ropes.begin());
    if (layer.rope == std::ssize(config.ropes)) config.ropes.push_back(rope);
    config.max_length = std::min(config.max_length, rope.reach);
  }
}

}  // namespace

std::int64_t ModelConfig::layer_parameters() const {
  const std::int64_t outputs = 2 * (heads.queries + heads.kv) * heads.width + 3 * inner;
  return outputs * hidden * std::ssize(layers);
}

std::string describe(const ModelConfig& config) {
  const auto sliding =
      std::ranges::count_if(config.layers, [](const LayerConfig& layer) { return layer.window > 0; });
  return fmt::format("{} layers ({} sliding), width {}, {} heads of {} on {} KV heads, RoPE base {}",
                     config.layers.size(), sliding, config.hidden, config.heads.queries, config.heads.width,
                     config.heads.kv, config.ropes[0].base);
}

Json text_config_of(const Json& config) {
  Json merged = config;
  if (const auto nested = config.find("text_config"); nested != config.end() && nested->is_object())
    merged.update(*nested);
  return merged;
}

ModelConfig read_model_config(const Json& config_json, const std::string& source) {
  const Family& family = family_of(Fields(config_json, source + ": "), source);
  const Json merged = text_config_of(config_json);
  const Fields fields(merged, source + ": ");
  if (fields.find("quantization_config") != nullptr) {
    fail("{}: the model is quantised, which is not supported; use its bf16, fp16 or fp32 original", source);
  }
  const std::string activation = fields.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") fields.refuse("hidden_act", "silu");

  ModelConfig config;

  config.vocabulary = size_of(fields, "vocab_size", (1 << kTokenBits) - 1);
  config.hidden = size_of(fields, "hidden_size", 32'768);
  config.inner = size_of(fields, "intermediate_size", kMaxWidth);
  config.heads = read_heads(fields, family, config.hidden);
  config.layers.resize(size_of(fields, "num_hidden_layers", kMaxLayers));
  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", 1e-6));
  config.tied_head = fields.flag("tie_word_embeddings").value_or(false);
  family.read_own(fields, config);
  read_ropes(fields, fields.count("max_position_embeddings", family.max_positions), config);
  if (config.max_length < 2) fields.refuse("max_position_embeddings", "at least 2");
  return config;
}

}  // namespace forerun
