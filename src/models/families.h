#pragma once

#include <optional>
#include <string>

#include "models/config.h"

namespace forerun {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxHeads = 1024;
constexpr int kMaxExperts = 4096;

// What sets a family apart. The defaults are those of its config class in `transformers`.
struct Family {
  const char* architecture;
  const char* model_type;
  int max_positions;
  int head_width;  // 0: hidden_size / num_attention_heads; -1: read_own() reads the heads
  void (*read_own)(const Fields& fields, ModelConfig& config);
  const char* defaults = "{}";  // of fields that all families have
  bool is_trainable = false;
};

const Family& family_of(const Fields& fields, const std::string& source);

int size_of(const Fields& fields, const char* key, int limit, std::optional<int> otherwise = {});

void read_attention_bias(const Fields& fields, ModelConfig& config, bool otherwise = false);

// For each layer, whether layer_types gives it `type` and not full_attention. Without that list, every
// `period`-th layer is a full one.
std::vector<bool> layers_of_type(const Fields& fields, const ModelConfig& config, const char* type,
                                 int period);

// In expert_families.cc.
Routing read_choice(const Fields& fields, const char* key, int experts, int top_k);
void read_granite_moe(const Fields& fields, ModelConfig& config);
void read_qwen3_experts(const Fields& fields, ModelConfig& config);
void read_deepseek_v2(const Fields& fields, ModelConfig& config);
void read_deepseek_v3(const Fields& fields, ModelConfig& config);
void read_deepseek_v32(const Fields& fields, ModelConfig& config);

// In files of their own.
void read_qwen3_5(const Fields& fields, ModelConfig& config);
void read_qwen3_5_experts(const Fields& fields, ModelConfig& config);
extern const char kQwen35ExpertDefaults[];
void read_gemma4(const Fields& fields, ModelConfig& config);
extern const char kGemma4Defaults[];
void read_gemma4_unified(const Fields& fields, ModelConfig& config);
void read_gpt_oss(const Fields& fields, ModelConfig& config);
extern const char kGptOssDefaults[];

}  // namespace forerun
