// GLM-4.5 and later, which all have DeepSeek-V3's experts. glm4_moe has GQA with partial RoPE, and
// glm4_moe_lite has MLA. glm_moe_dsa adds an indexer, whose selection the layers after it may reuse.
#include <nlohmann/json.hpp>

#include "models/deepseek.h"
#include "models/llama.h"
#include "models/registry.h"

namespace forerun {
namespace {

ConfigFields with_glm_defaults(const ConfigFields& given) {
  return given.with_defaults(R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "n_group": 1,
      "topk_group": 1, "first_k_dense_replace": 1, "qk_nope_head_dim": 192, "v_head_dim": 256})");
}

// For each layer, whether it reuses the last indexer's selection.
std::vector<bool> read_shared_indexers(const ConfigFields& fields, int layers) {
  const Json* pattern = fields.find("index_topk_pattern");
  const bool has_list = fields.find("indexer_types") != nullptr || pattern == nullptr || pattern->is_string();
  const char* key = has_list ? "indexer_types" : "index_topk_pattern";
  const std::vector<std::string> types = read_layer_list(fields, key, layers, {"full", "shared"});
  const std::string letters = types.empty() ? fields.text("index_topk_pattern").value_or("") : "";
  if (!letters.empty() &&
      (std::ssize(letters) != layers || letters.find_first_not_of("FS") != std::string::npos))
    fields.refuse("index_topk_pattern", "an F or an S for each layer");
  const int period = std::max(fields.integer("index_topk_freq").value_or(1), 1);
  const std::int64_t offset = fields.integer("index_skip_topk_offset").value_or(2);
  std::vector<bool> is_shared(layers);
  for (int i = 0; i < layers; ++i)
    is_shared[i] = !types.empty()     ? types[i] == "shared"
                   : !letters.empty() ? letters[i] == 'S'
                                      : std::max<std::int64_t>(i - offset + 1, 0) % period != 0;
  if (is_shared[0]) fields.refuse("indexer_types", "a list that gives the first layer an indexer");
  return is_shared;
}

}  // namespace

DecoderSpec read_glm4_moe(const ConfigFields& given) {
  const ConfigFields fields = with_glm_defaults(given.with_defaults(R"({"max_position_embeddings": 131072,
      "num_key_value_heads": 8, "n_routed_experts": 128, "num_experts_per_tok": 8})"));
  const DecoderConfig c = read_decoder_config(fields);
  GqaConfig attention = read_partial_gqa(fields, c, 0.5);
  attention.qkv_bias = fields.flag("attention_bias").value_or(false);
  if (fields.flag("use_qk_norm").value_or(false)) attention.qk_norm = c.norm;
  return deepseek_like_decoder<LlamaLayer>(
      fields, c, {c.norm, attention, {c.hidden, c.intermediate}, read_deepseek_v3_moe(fields, c.hidden)});
}

DecoderSpec read_glm4_moe_lite(const ConfigFields& given) {
  return read_deepseek_v3(
      with_glm_defaults(given.with_defaults(R"({"n_routed_experts": 64, "num_experts_per_tok": 4,
      "routed_scaling_factor": 1.8})")));
}

DecoderSpec read_glm_moe_dsa(const ConfigFields& given) {
  const ConfigFields fields =
      with_glm_defaults(given.with_defaults(R"({"n_routed_experts": 256, "num_experts_per_tok": 8,
      "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "q_lora_rank": 2048, "index_n_heads": 32})"));
  const DecoderConfig c = read_decoder_config(fields);
  MlaConfig attention = read_mla(fields, c.hidden, true);
  attention.shape.interleaved_index_rope = true;
  const std::vector<bool> is_shared = read_shared_indexers(fields, c.num_layers);
  return deepseek_like_decoder<DeepSeekLayer>(
      fields, c, {c.norm, attention, {c.hidden, c.intermediate}, read_deepseek_v3_moe(fields, c.hidden)},
      [&](int i, DeepSeekLayer::Config& layer) {
        if (!is_shared[i]) return;
        MlaShape& shape = layer.attention.shape;
        layer.attention.reused_top_k = shape.index_top_k;
        shape.index_heads = shape.index_head_dim = 0;
      });
}

}  // namespace forerun
