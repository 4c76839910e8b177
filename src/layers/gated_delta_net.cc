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
  Matrix pending;  // the inputs of unverified rows, for all layers
};

namespace {

// Holds a recurrent state for each slot and snapshot. Verifying a tree leaves the state unchanged, and
// commit() adds the accepted rows to it.
struct RecurrentStateCache final : Cache {
  struct Shape {
    DeltaShape delta;
    bool operator==(const Shape&) const { return true; }  // a model's recurrent layers are all alike
  } shape;
  Scratch<GatedDeltaNet::Buffers> buffers;

  void allocate(Arena& arena, const Backend& /*backend*/, const CacheSizes& sizes,
                Caches& caches) const override {
    caches.recurrent = {
        shape.delta, layers, sizes.slots,
        arena.matrix(DType::kF32, sizes.slots + sizes.snapshots, layers * shape.delta.state_floats())};
    if (sizes.snapshots > 0)
      caches.recurrent.snapshot_points = arena.table<SnapshotPoint>(sizes.slots, kMaxSnapshotPoints);
  }

  void commit(const Forward& f, DeviceSpan<Outcome> outcomes) const override {
    const Recurrence pass{f.caches.recurrent, 0, layers, f.batch, f[buffers].pending, {}, {}, outcomes};
    f.enqueue(DeltaRuleOp{pass});
    f.enqueue(SaveDeltaInputsOp{pass});
  }
};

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

}  // namespace

GatedDeltaNet::GatedDeltaNet(const Builder& b, const DeltaNetConfig& c)
    : key_heads_(b.split_heads(c.shape.key_heads, "key heads of recurrent layers")),
      value_heads_(key_heads_ * (c.shape.value_heads / c.shape.key_heads)),
      shape_{key_heads_.count, value_heads_.count, c.shape.key_width, c.shape.value_width, c.shape.taps},
      layer_(b.stats().recurrent_layers++),
      inputs_(b,
              {{"in_proj_qkv", shape_.channels(), c.shape.channels(), stored_channels(shape_, key_heads_)},
               {"in_proj_z", value_heads_ * shape_.value_width},
               {"in_proj_b", value_heads_},
               {"in_proj_a", value_heads_}},
              c.hidden, {.bf16_parts = 2}),
      output_(b, "out_proj", c.hidden, value_heads_ * shape_.value_width),
      buffers_(b.scratch("delta_net", [shape = shape_](const ScratchAllocator& a) {
        return Buffers{a.f32(first_factor(shape) + 2 * shape.value_heads), a.f32(shape.mixed_floats()),
                       a.f32(shape.value_heads * shape.value_stride()), a.activations(shape.values()),
                       a.arena.matrix(DType::kF32, a.stack.stats().recurrent_layers * a.sizes.draft_rows,
                                      shape.channels() + shape.mixed_floats())};
      })) {
  if (const int cp = b.options().layout.cp; cp > 1)
    b.refuse_layout(fmt::format("--cp is {}, but recurrent layers take their tokens in order", cp));
  b.add_to_cache<RecurrentStateCache>({shape_}).buffers = buffers_;
  b.stats().state_bytes += sizeof(float) * 1.0 * shape_.state_floats();
  b.on_load([this, b, c](WeightLoader& loader) {
    decay_logs_ = loader.vector(b.name("A_log"), value_heads_);
    decay_biases_ = loader.vector(b.name("dt_bias"), value_heads_);
    norm_ = {loader.vector(b.name("norm.weight"), shape_.value_width), c.norm_epsilon};
    // The op wants the filters as [tokens back][channel].
    const std::vector<float> stored =
        loader.array(b.name("conv1d.weight"), {c.shape.channels(), 1, shape_.taps});
    const RowOrder stored_channel = stored_channels(shape_, key_heads_);
    std::vector<float> filters(shape_.channels() * shape_.taps);
    for (int i = 0; i < std::ssize(filters); ++i)
      filters[i] =
          stored[(stored_channel(i % shape_.channels()) + 1) * shape_.taps - 1 - i / shape_.channels()];
    filters_ = loader.upload(filters).data;
  });
}

void GatedDeltaNet::operator()(const Forward& f, const LinearInput& in, Output out) const {
  const Buffers& buffers = f[buffers_];
  const Recurrence pass{f.caches.recurrent, layer_,       1, f.batch, buffers.pending,
                        buffers.projected,  buffers.mixed};
  const Matrix gated = buffers.gated.first(in.rows());
  inputs_(f, in, buffers.projected);
  const Matrix factors = buffers.projected.columns(first_factor(shape_), 2 * shape_.value_heads);
  f.enqueue(CausalConvOp{pass, filters_, factors, decay_logs_, decay_biases_});
  f.enqueue(DeltaRuleOp{pass, buffers.scanned});
  f.enqueue(FinishDeltaRuleOp{{pass},
                              {buffers.scanned, shape_.value_stride(), buffers.projected, shape_.channels(),
                               shape_.value_width, norm_.scale, norm_.epsilon, gated}});
  output_(f, gated, out);
}

}  // namespace forerun
