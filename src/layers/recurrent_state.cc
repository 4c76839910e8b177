#include "layers/recurrent_state.h"

#include <climits>

#include "base/fail.h"

namespace forerun {
namespace {

struct RecurrentStateCache final : Cache {
  using Shape = DeltaShape;
  Shape shape;
  Scratch<Matrix> pending;

  void allocate(Arena& /*arena*/, const Backend& /*backend*/, const CacheSizes& /*sizes*/,
                Caches& caches) const override {
    int first = 0;
    for (const RecurrentCache& earlier : caches.recurrent_parts) first += earlier.states.cols;
    RecurrentCache& own = caches.recurrent_parts[index] = caches.recurrent;
    own.shape = shape;
    own.layers = layers;
    if (own.states.data == nullptr) return;  // the arena only counts
    own.states = own.states.columns(first, layers * shape.state_floats());
  }

  void commit(const Forward& f, DeviceSpan<Outcome> outcomes) const override {
    const Recurrence pass{f.caches.recurrent_parts[index], 0, layers, f.batch, f[pending], {}, {}, outcomes};
    if (shape.value_heads > 0) f.enqueue(DeltaRuleOp{pass});
    f.enqueue(SaveDeltaInputsOp{pass});
  }
};

}  // namespace

RecurrentState::RecurrentState(const Builder& b, const DeltaShape& shape) {
  if (const int cp = b.options().layout.cp; cp > 1)
    b.refuse_layout(fmt::format("--cp is {}, but recurrent layers take their tokens in order", cp));
  auto& cache = b.add_to_cache<RecurrentStateCache>(shape);
  cache_ = cache.index;
  layer_ = cache.layers - 1;
  cache.pending = pending_ =
      b.scratch(fmt::format("pending {}", cache_), [&cache](const ScratchAllocator& a) {
        return a.arena.matrix(DType::kF32, cache.layers * a.sizes.draft_rows,
                              cache.shape.channels() + cache.shape.mixed_floats());
      });
  b.stats().recurrent_layers += 1;
  b.stats().state_bytes += sizeof(float) * 1.0 * shape.state_floats();
  // A request's state is one matrix row, whose width must fit an int.
  if (b.stats().state_bytes / sizeof(float) > INT_MAX)
    fail(
        "config.json gives each request over 8 GB of recurrent state; check num_hidden_layers and the "
        "layers' sizes");
}

Recurrence RecurrentState::pass(const Forward& f, Matrix raw, Matrix mixed) const {
  return {f.caches.recurrent_parts[cache_], layer_, 1, f.batch, f[pending_], raw, mixed};
}

const float* load_conv_filters(WeightLoader& loader, const std::string& name, int stored_channels, int taps,
                               int channels, const RowOrder& stored_channel) {
  const std::vector<float> stored = loader.array(name, {stored_channels, 1, taps});
  std::vector<float> filters(channels * taps);
  for (int i = 0; i < std::ssize(filters); ++i)
    filters[i] = stored[(stored_channel(i % channels) + 1) * taps - 1 - i / channels];
  return loader.upload(filters).data;
}

}  // namespace forerun
