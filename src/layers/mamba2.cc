#include "layers/mamba2.h"

namespace forerun {

struct Mamba2::Buffers {
  // C, B and x before the convolution, and then the output's gates (z). From first_step() on, each head's dt.
  Matrix projected;
  Matrix mixed;  // the convolution's output
  Matrix scanned;
  Matrix gated;
  Matrix normed;
};

namespace {

int first_step(DeltaShape shape) { return round_up(shape.channels() + shape.values(), kStrideUnit); }

// Maps a rank's channels, which are C, B and x, to those of conv1d, which has all of x, then B, then C.
RowOrder stored_mamba_channels(DeltaShape all, Slice groups, Slice heads) {
  return [=, keys = groups.count * all.key_width](int channel) {
    if (channel >= 2 * keys) return heads.first * all.value_width + channel - 2 * keys;
    return all.values() + (channel < keys ? all.keys() : 0) + groups.first * all.key_width + channel % keys;
  };
}

// in_proj has z, then conv1d's channels, then dt.
std::vector<LinearPart> mamba_parts(DeltaShape all, DeltaShape own, Slice groups, Slice heads) {
  const int rows = all.values() + all.channels() + all.value_heads;
  return {LinearPart::within("in_proj", own.channels(), all.values(), rows,
                             stored_mamba_channels(all, groups, heads)),
          LinearPart::within("in_proj", heads * all.value_width, 0, rows),
          LinearPart::within("in_proj", heads, rows - all.value_heads, rows)};
}

}  // namespace

Mamba2::Mamba2(const Builder& b, const Mamba2Config& c)
    : groups_(b.split_kv_heads(c.shape.key_heads, "Mamba groups")),
      heads_(b.split_heads(c.shape.value_heads, "Mamba heads")),
      shape_{groups_.count, heads_.count, c.shape.key_width, c.shape.value_width, c.shape.taps, true},
      state_(b, shape_),
      inputs_(b, mamba_parts(c.shape, shape_, groups_, heads_), c.hidden,
              {.bias = c.projection_bias, .bf16_parts = 1}),
      norm_(b / "norm", {{c.shape.values(), c.norm_epsilon}, c.shape.key_heads, heads_ * shape_.value_width}),
      output_(b, "out_proj", c.hidden, heads_ * shape_.value_width, {.bias = c.projection_bias}),
      conv_{.least_step = c.least_step, .most_step = c.most_step},
      buffers_(b.scratch("mamba", [shape = shape_](const ScratchAllocator& a) {
        return Buffers{a.f32(first_step(shape) + shape.value_heads), a.f32(shape.mixed_floats()),
                       a.f32(shape.value_heads * shape.value_stride()), a.f32(shape.values()),
                       a.activations(shape.values())};
      })) {
  b.on_load([this, b, c](WeightLoader& loader) {
    const RowOrder channel = stored_mamba_channels(c.shape, groups_, heads_);
    conv_.filters = load_conv_filters(loader, b.name("conv1d.weight"), c.shape.channels(), shape_.taps,
                                      shape_.channels(), channel);
    conv_.decay_logs = loader.vector(b.name("A_log"), heads_);
    conv_.decay_biases = loader.vector(b.name("dt_bias"), heads_);
    skips_ = loader.vector(b.name("D"), heads_);
    if (!c.conv_bias) return;
    const std::vector<float> stored = loader.floats(b.name("conv1d.bias"), c.shape.channels());
    std::vector<float> biases(shape_.channels());
    for (int i = 0; i < shape_.channels(); ++i) biases[i] = stored[channel(i)];
    conv_.biases = loader.upload(biases).data;
  });
}

void Mamba2::operator()(const Forward& f, const LinearInput& in, Output out) const {
  const Buffers& buffers = f[buffers_];
  const Matrix gated = buffers.gated.first(in.rows());
  const Matrix normed = buffers.normed.first(in.rows());
  CausalConvOp conv = conv_;
  conv.pass = state_.pass(f, buffers.projected, buffers.mixed);
  conv.factors = buffers.projected.columns(first_step(shape_), shape_.value_heads);

  inputs_(f, in, buffers.projected);
  f.enqueue(conv);
  f.enqueue(DeltaRuleOp{conv.pass, buffers.scanned});
  f.enqueue(SaveDeltaInputsOp{conv.pass});
  f.enqueue(MambaGateOp{conv.pass, buffers.scanned, skips_, shape_.channels(), gated});
  norm_(f, gated, normed);
  output_(f, normed, out);
}

}  // namespace forerun
