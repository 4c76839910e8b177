#pragma once

#include "layers/linear.h"

namespace forerun {

struct DeltaNetConfig {
  int hidden = 0;
  DeltaShape shape;
  float norm_epsilon = 0;
};

// Linear attention by the gated delta rule: a short causal convolution, a recurrent state for each head, and
// a gated RMSNorm. Tensor parallelism splits it by key heads.
class GatedDeltaNet final : public Attention {
 public:
  using Config = DeltaNetConfig;
  struct Buffers;

  GatedDeltaNet(const Builder& b, const DeltaNetConfig& config);

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;
  void store_kv(const Forward&, Matrix) const override { FORERUN_CHECK(false); }  // it has no KV

 private:
  Slice key_heads_;
  Slice value_heads_;
  DeltaShape shape_;
  int layer_;  // among the recurrent ones
  Linear inputs_;
  Linear output_;
  const float* filters_ = nullptr;
  const float* decay_logs_ = nullptr;
  const float* decay_biases_ = nullptr;
  Norm norm_;
  Scratch<Buffers> buffers_;
};

}  // namespace forerun
