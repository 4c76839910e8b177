#include "models/families.h"

#include <array>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun {
namespace {

int window_of(const Fields& fields) {
  return fields.is_null("sliding_window") ? 0 : fields.count("sliding_window", 4096);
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

void read_qwen2(const Fields& fields, ModelConfig& config) {
  config.qkv_bias = true;
  read_qwen_windows(fields, config);
}

constexpr Family trainable(Family family) {
  family.is_trainable = true;
  return family;
}

constexpr std::array kFamilies{
    trainable(Family{"LlamaForCausalLM", "llama", 2048, 0,
                     [](const Fields& fields, ModelConfig& config) {
                       read_attention_bias(fields, config);
                       config.mlp_bias = fields.flag("mlp_bias").value_or(false);
                     }}),
    trainable(Family{"MistralForCausalLM", "mistral", 131072, 0,
                     [](const Fields& fields, ModelConfig& config) {
                       if (fields.find("layer_types") != nullptr)
                         fields.refuse("layer_types", "absent for this architecture");
                       for (LayerConfig& layer : config.layers) layer.window = window_of(fields);
                     }}),
    trainable(Family{"Qwen2ForCausalLM", "qwen2", 32768, 0, read_qwen2}),
    Family{"MiMoForCausalLM", "mimo", 32768, 0, read_qwen2},
    trainable(Family{"Qwen3ForCausalLM", "qwen3", 32768, 128,
                     [](const Fields& fields, ModelConfig& config) {
                       config.head_norms = true;
                       read_attention_bias(fields, config);
                       read_qwen_windows(fields, config);
                     }}),
    Family{"Qwen3MoeForCausalLM", "qwen3_moe", 32768, 0,
           [](const Fields& fields, ModelConfig& config) {
             config.head_norms = true;
             read_attention_bias(fields, config);
             for (LayerConfig& layer : config.layers)
               layer.window = fields.flag("use_sliding_window").value_or(false) ? window_of(fields) : 0;
             read_qwen3_experts(fields, config);
           }},
    Family{"GraniteMoeForCausalLM", "granitemoe", 2048, 0, read_granite_moe},
    Family{"DeepseekV2ForCausalLM", "deepseek_v2", 2048, -1, read_deepseek_v2},
    Family{"DeepseekV3ForCausalLM", "deepseek_v3", 4096, -1, read_deepseek_v3},
    Family{"DeepseekV32ForCausalLM", "deepseek_v32", 163840, -1, read_deepseek_v32},
    Family{"Qwen3_5ForCausalLM", "qwen3_5_text", 32768, 256, read_qwen3_5},
    Family{"Qwen3_5ForConditionalGeneration", "qwen3_5", 32768, 256, read_qwen3_5},
    Family{"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", 32768, 256, read_qwen3_5_experts,
           kQwen35ExpertDefaults},
    Family{"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", 32768, 256, read_qwen3_5_experts,
           kQwen35ExpertDefaults},
    Family{"Gemma4ForCausalLM", "gemma4_text", 131072, 256, read_gemma4, kGemma4Defaults},
    Family{"Gemma4ForConditionalGeneration", "gemma4", 131072, 256, read_gemma4, kGemma4Defaults},
    Family{"Gemma4UnifiedForCausalLM", "gemma4_unified_text", 262144, 256, read_gemma4_unified,
           kGemma4Defaults},
    Family{"Gemma4UnifiedForConditionalGeneration", "gemma4_unified", 262144, 256, read_gemma4_unified,
           kGemma4Defaults},
    Family{"GptOssForCausalLM", "gpt_oss", 131072, 64, read_gpt_oss, kGptOssDefaults},
};

}  // namespace

const Family& family_of(const Fields& fields, const std::string& source) {
  const Json* listed = fields.find("architectures");
  const Json* architecture =
      listed != nullptr && listed->is_array() && !listed->empty() ? &listed->front() : listed;
  const Json* type = fields.find("model_type");
  if (architecture == nullptr && type == nullptr)
    fields.refuse("architectures", "a list such as [\"LlamaForCausalLM\"]");
  if (type != nullptr && type->is_string() && type->get<std::string>().ends_with("_assistant"))
    fail("{}: this is an assistant, which can only draft; name it in --draft", source);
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

std::vector<bool> layers_of_type(const Fields& fields, const ModelConfig& config, const char* type,
                                 int period) {
  const Json* types = fields.find("layer_types");
  std::vector<bool> has_type(config.layers.size());
  for (std::size_t i = 0; i < has_type.size(); ++i) {
    if (types != nullptr && (!types->is_array() || types->size() != has_type.size() ||
                             ((*types)[i] != type && (*types)[i] != "full_attention")))
      fields.refuse("layer_types", fmt::format("a list with {} or full_attention for each layer", type));
    has_type[i] = types != nullptr ? (*types)[i] == type : (i + 1) % period != 0;
  }
  return has_type;
}

void read_attention_bias(const Fields& fields, ModelConfig& config, bool otherwise) {
  config.qkv_bias = config.output_bias = fields.flag("attention_bias").value_or(otherwise);
}

int size_of(const Fields& fields, const char* key, int limit, std::optional<int> otherwise) {
  const int value = fields.count(key, otherwise);
  if (value > limit) fields.refuse(key, fmt::format("at most {}", limit));
  return value;
}

}  // namespace forerun
