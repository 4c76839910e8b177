#include "bench/shapes.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/ascii.h"
#include "bench/bench.h"
#include "bench/tower_speed.h"
#include "draft/block_model.h"
#include "draft/eagle_model.h"
#include "load/formats.h"
#include "models/registry.h"

namespace forerun {
namespace {

struct Shape {
  const char* name;
  const char* model_type;
  int vocabulary, hidden, intermediate, layers, heads, kv_heads, head_dim, positions;
  bool tied;
  const char* more = "{}";  // further fields of config.json
};

constexpr std::array kShapes{
    Shape{"smollm2-135m", "llama", 49152, 576, 1536, 30, 9, 3, 64, 8192, true},
    Shape{"smollm2-360m", "llama", 49152, 960, 2560, 32, 15, 5, 64, 8192, true},
    Shape{"smollm2-1.7b", "llama", 49152, 2048, 8192, 24, 32, 32, 64, 8192, true},
    Shape{"qwen3-0.6b", "qwen3", 151936, 1024, 3072, 28, 16, 8, 128, 40960, true},
    Shape{"qwen3-8b", "qwen3", 151936, 4096, 12288, 36, 32, 8, 128, 40960, false},
    Shape{"llama-3.1-8b", "llama", 128256, 4096, 14336, 32, 32, 8, 128, 131072, false},
    Shape{"qwen3-30b-a3b", "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, 40960, false,
          R"({"norm_topk_prob": true})"},
    Shape{"qwen3.5-0.8b", "qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, 262144, true,
          R"({"linear_num_value_heads": 16})"},
    Shape{"qwen3.5-9b", "qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 256, 262144, false},
    Shape{"qwen3.5-35b-a3b", "qwen3_5_moe_text", 248320, 2048, 6144, 40, 16, 2, 256, 262144, false},
    Shape{"gemma-4-31b", "gemma4_text", 262144, 5376, 21504, 60, 32, 16, 256, 262144, true,
          R"({"sliding_window": 1024, "hidden_size_per_layer_input": 0, "attention_k_eq_v": true,
              "num_global_key_value_heads": 4, "final_logit_softcapping": 30})"},
    Shape{"gpt-oss-20b", "gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, 131072, false,
          R"({"num_local_experts": 32})"},
    Shape{"smollm3-3b", "smollm3", 128256, 2048, 11008, 36, 16, 4, 128, 65536, true},
    Shape{"glm-4.7-flash", "glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, 64, 202752, false,
          R"({"moe_intermediate_size": 1536, "q_lora_rank": 768})"},
    Shape{"nemotron-3-nano", "nemotron_h", 131072, 2688, 1856, 52, 32, 2, 128, 262144, false,
          R"({"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
              "mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5,
              "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712})"},
    // V4-Flash's first layers, of which as many fit an H100 in bf16.
    Shape{"deepseek-v4-flash-4-layers", "deepseek_v4", 129280, 4096, 2048, 4, 64, 1, 512, 65536, false,
          R"({"compress_ratios": [0, 0, 4, 128]})"},
    // As many of DeepSeek's MoE layers as fit an H100.
    Shape{"deepseek-v3.2-3-layers", "deepseek_v32", 129280, 7168, 18432, 3, 128, 128, 64, 8192, false,
          R"({"first_k_dense_replace": 0, "moe_intermediate_size": 2048})"},
    Shape{"qwen3-30b-a3b-4-layers", "qwen3_moe", 4096, 2048, 6144, 4, 32, 4, 128, 40960, false,
          R"({"norm_topk_prob": true})"},
    // One rank's shard of Llama with --tp 8, and of DeepSeek with --dp 32. The latter keeps 8 experts and
    // routes every row to them, which gives each the rows that it would get from all 32 ranks.
    Shape{"llama-3.1-70b-rank", "llama", 16032, 8192, 3584, 80, 8, 1, 128, 8192, false},
    Shape{"deepseek-v3.2-rank", "deepseek_v32", 129280, 7168, 18432, 61, 128, 128, 64, 8192, false,
          R"({"moe_intermediate_size": 2048, "n_routed_experts": 8, "n_group": 1, "topk_group": 1})"},
    // One rank of DeepSeek with --pp 2 --tp 8 --ep 8. A row sends it one of its 8 experts, on average.
    Shape{"deepseek-v3.2-stage-rank", "deepseek_v32", 16160, 7168, 2304, 31, 16, 16, 64, 163840, false,
          R"({"moe_intermediate_size": 2048, "n_routed_experts": 32, "num_experts_per_tok": 1, "n_group": 1,
              "topk_group": 1})"},
};

// Published drafters use Llama's layers, whatever their target's architecture is.
LlamaConfig dense_shape(const ModelInfo& target, int layers) {
  const int wide = ceil_div(target.hidden, 128);
  const bool has_gqa = !target.attention.empty() && !target.attention[0].mla;
  const AttentionStats like =
      has_gqa ? target.attention[0]
              : AttentionStats{.heads = {wide, std::gcd(wide, 8), 128}, .rope_base = 10'000};
  LlamaConfig shape{{.vocabulary = target.vocabulary,
                     .hidden = target.hidden,
                     .intermediate = target.intermediate,
                     .num_layers = layers,
                     .norm = {target.hidden, target.norm.epsilon}}};
  for (int i = 0; i < layers; ++i) {
    shape.add_layer({.hidden = target.hidden,
                     .heads = {like.heads.queries, like.heads.kv, like.heads.head_dim},
                     .rope = plain_rope(like.rope_base, like.heads.head_dim),
                     .qk_norm = like.has_qk_norm ? std::optional(shape.norm) : std::nullopt});
  }
  return shape;
}

}  // namespace

std::optional<DecoderSpec> find_shape(std::string name) {
  name = in_lower_case(name);
  const auto* shape = std::ranges::find(kShapes, name, &Shape::name);
  if (shape == kShapes.end()) return std::nullopt;
  Json config{{"model_type", shape->model_type},
              {"vocab_size", shape->vocabulary},
              {"hidden_size", shape->hidden},
              {"intermediate_size", shape->intermediate},
              {"num_hidden_layers", shape->layers},
              {"num_attention_heads", shape->heads},
              {"num_key_value_heads", shape->kv_heads},
              {"head_dim", shape->head_dim},
              {"max_position_embeddings", shape->positions},
              {"tie_word_embeddings", shape->tied}};
  config.update(Json::parse(shape->more));
  return read_decoder_spec(config, name);
}

std::unique_ptr<DraftModel> make_random_drafter(const EngineOptions& options, const Model& target,
                                                Tensors& target_tensors) {
  const int layers = target.info().num_layers;
  const DraftOptions draft_options{drafter_precision(options, target.backend())};
  if (options.draft == "dspark") {
    constexpr int kLayers = 5;
    BlockConfig block{.shape = dense_shape(target.info(), kLayers),
                      .causal = std::vector(kLayers, false),
                      .size = 7,
                      .shifted = true,
                      .markov = Markov::kVanilla,
                      .rank = 256,
                      .has_confidence = true,
                      .confidence_sees_markov = true};
    for (int i = 0; i < kLayers; ++i) block.aux_layers.push_back(layers * (2 * i + 1) / (2 * kLayers));
    return std::make_unique<BlockModel>(target, target_tensors, block, *make_random_tensors(1, false),
                                        draft_options);
  }
  EagleConfig config{.shape = dense_shape(target.info(), 1),
                     .first_layer = "layers.0.",
                     .aux_layers = {std::min(2, layers), layers / 2, std::max(layers - 3, 0)}};
  config.shape.vocabulary = std::min(config.shape.vocabulary, 32'000);
  return std::make_unique<EagleModel>(target, target_tensors, config, *make_random_tensors(1, true),
                                      draft_options);
}

std::string built_in_shapes() {
  std::string names;
  for (const Shape& shape : kShapes) names += std::string(shape.name) + ", ";
  return names + kTowerShape;
}

}  // namespace forerun
