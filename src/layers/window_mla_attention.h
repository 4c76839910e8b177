#pragma once

#include "layers/mla_attention.h"

namespace forerun {

struct WindowMlaConfig {
  MlaShape shape;  // v_dim is the whole cached vector, and kv_lora_rank the part that RoPE leaves alone
  int query_rank = 0;
  // Each group of heads has its own low-rank output projection.
  int output_groups = 0;
  int output_rank = 0;
};

// The attention of DeepSeek-V4's drafter: MLA in a sliding window, in which each token's one cached vector is
// both key and value, its rotated part included.
class WindowMlaAttention final : public Attention {
 public:
  WindowMlaAttention(const Builder& b, const WindowMlaConfig& config, const NormConfig& norm,
                     const Rope& rope, int window);

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;
  void store_kv(const Forward& f, Matrix in) const override;

 private:
  struct Buffers;

  MlaShape shape_;
  MlaKv kv_;
  Linear kv_down_;
  Norm kv_norm_;
  QueryLatent query_down_;
  Linear query_up_;
  Linear output_down_;
  Linear output_up_;
  const float* sinks_ = nullptr;
  Scratch<Buffers> buffers_;
};

}  // namespace forerun
