#pragma once

#include "layers/recurrent_state.h"

namespace forerun {

struct ShortConvConfig {
  int hidden = 0;
  int taps = 0;
  bool bias = false;
};

// LFM2's gated short convolution, in place of attention. Tensor parallelism splits it by channels.
class ShortConv final : public Attention {
 public:
  using Config = ShortConvConfig;

  ShortConv(const Builder& b, const ShortConvConfig& c) : ShortConv(b, c, b.split_width(c.hidden)) {}

  void operator()(const Forward& f, const LinearInput& in, Output out) const override {
    const Recurrence pass = state_.pass(f, inputs_(f, in, f[projected_]));
    const Matrix convolved = f[convolved_].first(in.rows());
    f.enqueue(ShortConvOp{pass, filters_, biases_, convolved});
    f.enqueue(SaveDeltaInputsOp{pass});
    output_(f, convolved, out);
  }

 private:
  // in_proj has B, C and x.
  static LinearPart part(int index, Slice own) {
    return LinearPart::within("in_proj", own, index * own.whole, 3 * own.whole);
  }

  ShortConv(const Builder& b, const ShortConvConfig& c, Slice own)
      : state_(b, {.taps = c.taps, .plain_channels = 2 * own.count}),
        inputs_(b, {part(0, own), part(2, own), part(1, own)}, c.hidden, {.bias = c.bias}),
        output_(b, "out_proj", c.hidden, own, {.bias = c.bias}),
        projected_(b.f32("short conv", 3 * own.count)),
        convolved_(b.activations("short conv", own.count)) {
    b.on_load([this, b, c, own](WeightLoader& loader) {
      filters_ = load_conv_filters(loader, b.name("conv.weight"), own.whole, c.taps, own.count,
                                   [&](int channel) { return own.first + channel; });
      if (c.bias) biases_ = loader.vector(b.name("conv.bias"), own);
    });
  }

  RecurrentState state_;
  Linear inputs_;
  Linear output_;
  const float* filters_ = nullptr;
  const float* biases_ = nullptr;
  Scratch<Matrix> projected_;
  Scratch<Matrix> convolved_;
};

}  // namespace forerun
