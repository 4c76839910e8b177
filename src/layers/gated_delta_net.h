#pragma once

#include "layers/recurrent_state.h"

namespace forerun {

struct DeltaNetConfig {
  int hidden = 0;
  DeltaShape shape;
  float norm_epsilon = 0;
  bool has_sigmoid_gate = false;  // on the output, in place of SiLU
  // Qwen3-Next's in_proj_qkvz and in_proj_ba have one key head's rows after another.
  bool groups_by_head = false;
};

// Linear attention by the gated delta rule: a short causal convolution, a recurrent state for each head, and
// a gated RMSNorm. Tensor parallelism splits it by key heads.
class GatedDeltaNet final : public Attention {
 public:
  using Config = DeltaNetConfig;

  GatedDeltaNet(const Builder& b, const DeltaNetConfig& config);

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;

 private:
  struct Buffers;

  Slice key_heads_;
  Slice value_heads_;
  DeltaShape shape_;
  RecurrentState state_;
  bool has_sigmoid_gate_;
  Linear inputs_;
  Linear output_;
  const float* filters_ = nullptr;
  const float* decay_logs_ = nullptr;
  const float* decay_biases_ = nullptr;
  Norm norm_;
  Scratch<Buffers> buffers_;
};

}  // namespace forerun
