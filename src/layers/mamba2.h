#pragma once

#include "layers/group_rms_norm.h"
#include "layers/recurrent_state.h"

namespace forerun {

struct Mamba2Config {
  int hidden = 0;
  DeltaShape shape;  // a key head is a group of B and C, and its width is the state size
  float norm_epsilon = 0;
  bool conv_bias = true;
  bool projection_bias = false;
  float least_step = 0;  // time_step_limit
  float most_step = INFINITY;
};

// A Mamba-2 mixer. Its scan is the gated delta rule without the term that erases, so it runs on those
// kernels, with the same state under speculation. Tensor parallelism splits it by heads.
class Mamba2 final : public Attention {
 public:
  using Config = Mamba2Config;

  Mamba2(const Builder& b, const Mamba2Config& config);

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;

 private:
  struct Buffers;

  Slice groups_;
  Slice heads_;
  DeltaShape shape_;
  RecurrentState state_;
  Linear inputs_;
  GroupRmsNorm norm_;
  Linear output_;
  CausalConvOp conv_;  // its weights and limits
  const float* skips_ = nullptr;
  Scratch<Buffers> buffers_;
};

}  // namespace forerun
