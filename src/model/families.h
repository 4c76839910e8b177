#pragma once

#include <optional>
#include <string>

#include "model/config.h"

namespace forerun {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxHeads = 1024;

// What sets a family apart. The defaults are those of its config class in `transformers`.
struct Family {
  const char* architecture;
  const char* model_type;
  int max_positions;
  int head_width;  // 0: hidden_size / num_attention_heads; -1: read_own() reads the heads
  void (*read_own)(const Fields& fields, ModelConfig& config);
};

const Family& family_of(const Fields& fields, const std::string& source);

int size_of(const Fields& fields, const char* key, int limit, std::optional<int> otherwise = {});

// In expert_families.cc.
void read_granite_moe(const Fields& fields, ModelConfig& config);
void read_qwen3_experts(const Fields& fields, ModelConfig& config);
void read_deepseek_v2(const Fields& fields, ModelConfig& config);
void read_deepseek_v3(const Fields& fields, ModelConfig& config);
void read_deepseek_v32(const Fields& fields, ModelConfig& config);

}  // namespace forerun
