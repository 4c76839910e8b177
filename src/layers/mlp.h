#pragma once

#include "layers/linear.h"

namespace forerun {

struct MlpConfig {
  int hidden = 0;
  int intermediate = 0;
  Gate gate;  // SwiGLU by default
  bool bias = false;
  int width_factor = 1;  // multiplies `intermediate` after tensor parallelism has split it
};

// down(act(gate(x)) * up(x)), with gate and up fused into one matmul.
class Mlp final : public Sublayer {
 public:
  Mlp(const Builder& b, const MlpConfig& c) : Mlp(b, c, b.split_width(c.intermediate) * c.width_factor) {}

  void operator()(const Forward& f, const LinearInput& in, Output out) const override {
    down(f, activate(f, in), out);
  }

  Matrix activate(const Forward& f, const LinearInput& in) const { return gate_up_(f, in, f[intermediate_]); }
  void down(const Forward& f, Matrix activated, Output out) const { down_(f, activated, out); }

 private:
  Mlp(const Builder& b, const MlpConfig& c, Slice own)
      : gate_up_(b, {{"gate_proj", own}, {"up_proj", own}}, c.hidden, {.bias = c.bias, .gate = c.gate}),
        down_(b, "down_proj", c.hidden, own, {.bias = c.bias}),
        intermediate_(b.activations("intermediate", own.count)) {}

  Linear gate_up_;
  Linear down_;
  Scratch<Matrix> intermediate_;
};

}  // namespace forerun
