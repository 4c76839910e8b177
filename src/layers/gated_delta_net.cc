#include "layers/gated_delta_net.h"

#include <algorithm>

namespace forerun {

struct GatedDeltaNet::Buffers {
  // Queries, keys and values before the convolution, and then the output's gates. From first_factor() on, the
  // logits of each head's update rate (beta) and decay.
  Matrix projected;
  Matrix mixed;    // the convolution's output
  Matrix scanned;  // the delta rule's output
  Matrix gated;
};

namespace {

int first_factor(DeltaShape shape) { return round_up(shape.channels() + shape.values(), kStrideUnit); }

// Maps the channels of a rank with the shape `own` to the rows of in_proj_qkv and conv1d, which have all
// heads' queries, then their keys, then their values.
RowOrder stored_channels(DeltaShape own, Slice key_heads) {
  return [=](int channel) {
    const int part = std::min(channel / own.keys(), 2);
    const int of_head = (part < 2 ? own.keys() : own.values()) / key_heads.count;
    return part * own.key_width * (key_heads.whole - key_heads.count) + key_heads.first * of_head + channel;
  };
}

std::vector<LinearPart> input_parts(const DeltaNetConfig& c, DeltaShape own, Slice key_heads,
                                    Slice value_heads) {
  const RowOrder channel = stored_channels(own, key_heads);
  const Slice gates = value_heads * own.value_width;
  if (!c.groups_by_head)
    return {{"in_proj_qkv", own.channels(), c.shape.channels(), channel},
            {"in_proj_z", gates},
            {"in_proj_b", value_heads},
            {"in_proj_a", value_heads}};
  const int group = own.value_heads / own.key_heads;
  const int values = group * own.value_width;  // of a key head
  const int head_rows = 2 * own.key_width + 2 * values;
  // For a part with `width` rows for each key head, from row `first` of the head's `stride` rows on.
  const auto in_heads = [](int first, int width, int stride) {
    return [=](int row) { return row / width * stride + first + row % width; };
  };
  const RowOrder qkv = [=, keys = c.shape.keys()](int output) {
    const int row = channel(output);
    const int part = std::min(row / keys, 2);
    return in_heads(part * own.key_width, part < 2 ? own.key_width : values, head_rows)(row - part * keys);
  };
  const int rows = key_heads.whole * head_rows;
  return {{"in_proj_qkvz", own.channels(), rows, qkv},
          {"in_proj_qkvz", gates, rows, in_heads(head_rows - values, values, head_rows)},
          {"in_proj_ba", value_heads, 2 * value_heads.whole, in_heads(0, group, 2 * group)},
          {"in_proj_ba", value_heads, 2 * value_heads.whole, in_heads(group, group, 2 * group)}};
}

}  // namespace

GatedDeltaNet::GatedDeltaNet(const Builder& b, const DeltaNetConfig& c)
    : key_heads_(b.split_heads(c.shape.key_heads, "key heads of recurrent layers")),
      value_heads_(key_heads_ * (c.shape.value_heads / c.shape.key_heads)),
      shape_{key_heads_.count, value_heads_.count, c.shape.key_width, c.shape.value_width, c.shape.taps},
      state_(b, shape_),
      has_sigmoid_gate_(c.has_sigmoid_gate),
      inputs_(b, input_parts(c, shape_, key_heads_, value_heads_), c.hidden, {.bf16_parts = 2}),
      output_(b, "out_proj", c.hidden, value_heads_ * shape_.value_width),
      buffers_(b.scratch("delta_net", [shape = shape_](const ScratchAllocator& a) {
        return Buffers{a.f32(first_factor(shape) + 2 * shape.value_heads), a.f32(shape.mixed_floats()),
                       a.f32(shape.value_heads * shape.value_stride()), a.activations(shape.values())};
      })) {
  b.on_load([this, b, c](WeightLoader& loader) {
    decay_logs_ = loader.vector(b.name("A_log"), value_heads_);
    decay_biases_ = loader.vector(b.name("dt_bias"), value_heads_);
    norm_ = {loader.vector(b.name("norm.weight"), shape_.value_width), c.norm_epsilon};
    filters_ = load_conv_filters(loader, b.name("conv1d.weight"), c.shape.channels(), shape_.taps,
                                 shape_.channels(), stored_channels(shape_, key_heads_));
  });
}

void GatedDeltaNet::operator()(const Forward& f, const LinearInput& in, Output out) const {
  const Buffers& buffers = f[buffers_];
  const Recurrence pass = state_.pass(f, buffers.projected, buffers.mixed);
  const Matrix gated = buffers.gated.first(in.rows());
  inputs_(f, in, buffers.projected);
  const Matrix factors = buffers.projected.columns(first_factor(shape_), 2 * shape_.value_heads);
  f.enqueue(CausalConvOp{pass, filters_, factors, decay_logs_, decay_biases_});
  f.enqueue(DeltaRuleOp{pass, buffers.scanned});
  f.enqueue(FinishDeltaRuleOp{{pass},
                              {buffers.scanned, shape_.value_stride(), buffers.projected, shape_.channels(),
                               shape_.value_width, norm_.scale, norm_.epsilon, gated, has_sigmoid_gate_}});
  output_(f, gated, out);
}

}  // namespace forerun
