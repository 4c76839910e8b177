#include "pooling/pooling_model.h"

#include "load/formats.h"

namespace forerun {
namespace {

class WithoutHead final : public TensorsView {
 public:
  explicit WithoutHead(Tensors& stored) : TensorsView(stored) { stored.ignore("lm_head."); }

  bool has(const std::string& name) const override { return name != "lm_head.weight" && stored_.has(name); }
};

}  // namespace

PoolingModel::PoolingModel(Backend& backend, const PoolingSpec& spec, Tensors& tensors,
                           const EngineOptions& options, const Notify& notify)
    : encoder_stack_({.int8_kv = options.kv_cache_dtype == "int8"}) {
  ModelOptions own = target_options(options, backend, nullptr);
  if (const auto* bert = std::get_if<BertConfig>(&spec.body)) {
    encoder_.emplace(Builder(encoder_stack_), *bert);
    encoder_stack_.load(backend, tensors, {.precision = own.precision, .notify = notify});
    return;
  }
  DecoderSpec decoder = std::get<DecoderSpec>(spec.body);
  decoder.config.tied_head = true;  // the head never runs, and tying it avoids loading it
  own.frees_windows = false;
  WithoutHead view(tensors);
  decoder_.emplace(backend, std::move(decoder), view, notify, own);
}

PoolingModel::Memory PoolingModel::allocate(Arena& arena, const PassSizes& sizes, int blocks) const {
  return {stack().allocate_caches(arena, {.blocks = blocks}),
          decoder_ ? decoder_->make_activations(arena, sizes.rows, 1, sizes.length)
                   : Activations{.workspace = {arena, encoder_stack_, sizes}},
          arena.matrix(DType::kF32, sizes.rows, sizes.hidden)};
}

void PoolingModel::forward(const Batch& causal, const Batch& whole, DeviceSpan<int> token_types,
                           const Memory& memory) const {
  const Matrix states = memory.states.first(causal.rows.size);
  if (encoder_) {
    (*encoder_)({encoder_stack_, memory.activations.workspace, memory.caches, causal, &whole}, token_types,
                states);
  } else if (decoder_) {
    decoder_->forward(causal, memory.caches, memory.activations, {{decoder_->info().num_layers}, states});
    stack().enqueue(RmsNormOp{states, decoder_->final_norm(), states});
  }
}

}  // namespace forerun
