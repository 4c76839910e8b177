#pragma once

#include "layers/linear.h"

namespace forerun {

// If `gate` and `up` are equal, that module has the gate's rows and then the up projection's.
struct MlpNames {
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";

  static MlpNames numbered() { return {"w1", "w3", "w2"}; }
};

struct MlpConfig {
  int hidden = 0;
  int intermediate = 0;
  std::optional<Gate> gate = Gate{};                                         // SwiGLU by default
  ActivationOp::Function activation = ActivationOp::Function::kSquaredRelu;  // without a gate
  bool bias = false;
  int width_factor = 1;  // multiplies `intermediate` after tensor parallelism has split it
  MlpNames names;

  int up_matrices() const { return gate ? 2 : 1; }
  // The parts of the first matmul, for this rank's `own` outputs.
  std::vector<LinearPart> up_parts(Slice own, const std::string& prefix = "") const {
    if (!gate) return {{prefix + names.up, own}};
    if (names.gate != names.up) return {{prefix + names.gate, own}, {prefix + names.up, own}};
    return {LinearPart::within(prefix + names.gate, own, 0, 2 * own.whole),
            LinearPart::within(prefix + names.up, own, own.whole, 2 * own.whole)};
  }
};

// down(act(gate(x)) * up(x)), with gate and up fused into one matmul, or down(act(up(x))).
class Mlp final : public Sublayer {
 public:
  Mlp(const Builder& b, const MlpConfig& c) : Mlp(b, c, b.split_width(c.intermediate) * c.width_factor) {}

  void operator()(const Forward& f, const LinearInput& in, Output out) const override {
    down(f, activate(f, in), out);
  }

  Matrix activate(const Forward& f, const LinearInput& in) const {
    if (!ungated_) return up_(f, in, f[intermediate_]);
    const Matrix activated = f[intermediate_].first(in.rows());
    f.enqueue(ActivationOp{activation_, up_(f, in, f[*ungated_]), activated});
    return activated;
  }
  void down(const Forward& f, Matrix activated, Output out) const { down_(f, activated, out); }

 private:
  Mlp(const Builder& b, const MlpConfig& c, Slice own)
      : up_(b, c.up_parts(own), c.hidden, {.bias = c.bias, .gate = c.gate}),
        down_(b, c.names.down, c.hidden, own, {.bias = c.bias}),
        intermediate_(b.activations("intermediate", own.count)),
        activation_(c.activation) {
    if (!c.gate) ungated_ = b.f32("intermediate", own.count);
  }

  Linear up_;
  Linear down_;
  Scratch<Matrix> intermediate_;
  ActivationOp::Function activation_;
  std::optional<Scratch<Matrix>> ungated_;
};

}  // namespace forerun
