#include "models/model.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/fail.h"
#include "layers/weight_loader.h"

namespace forerun {
namespace {

constexpr std::size_t kMostMtpLayers = 8;

bool same_values(const WeightSource& a, const WeightSource& b) {
  constexpr int kRows = 64;
  std::vector<Bf16> first(std::size_t{kRows} * a.inputs);
  std::vector<Bf16> second(first.size());
  for (int row = 0; row < a.outputs; row += kRows) {
    a.read(row, std::min(kRows, a.outputs - row), first.data());
    b.read(row, std::min(kRows, a.outputs - row), second.data());
    if (std::memcmp(first.data(), second.data(), first.size() * sizeof(Bf16)) != 0) return false;
  }
  return true;
}

ModelConfig with_cache(ModelConfig config, const ModelForm& form) {
  if (form.int8_kv && config.latent)
    fail("the model has latent attention, whose cache is kept in bf16 only; leave --kv-cache-dtype out");
  config.heads.is_int8 |= form.int8_kv;
  // Under context parallelism, ranks store the keys of rows whose block tables they do not see.
  const bool frees =
      form.frees_windows && !config.latent && (form.ranks == nullptr || form.ranks->layout().cp == 1);
  for (LayerConfig& layer : config.layers) {
    if (!layer.has_kv && layer.kv_from < 0)
      fail("the model has no keys and values of its own, so it can only draft; name it in --draft");
    layer.expires |= frees && layer.window > 0 && layer.window < config.max_length;
  }
  return config;
}

}  // namespace

Model::Model(Backend& backend, ModelConfig shape, Tensors& tensors, const Notify& notify,
             const ModelForm& form)
    : config_(with_cache(std::move(shape), form)),
      kind_(form.original != nullptr ? Pass::Kind::kDraft : Pass::Kind::kTarget),
      vectors_(backend),
      layers_(backend, config_, vectors_, form.ranks),
      embedding_(form.original != nullptr ? form.original->embedding() : nullptr) {
  WeightLoader loader(layers_, tensors, vectors_, form.precision, notify);
  const int hidden = config().hidden;
  const int vocabulary = form.vocabulary > 0 ? form.vocabulary : config().vocabulary;
  load_embedding_and_head(loader, tensors, vocabulary, form.tables, notify);
  config_.vocabulary = vocabulary;
  if (config_.wire)
    layers_.wiring = config_.wire(loader, layers_,
                                  form.original != nullptr ? form.original->layers().wiring.get() : nullptr);
  for (int i = 0; i < layers_.size() && !layers_.wiring; ++i) {
    const std::string prefix = fmt::format("model.layers.{}.", i);
    layers_.weights[i].attention_norm = loader.shifted_norm(prefix + "input_layernorm", hidden);
    loader.layer(i, prefix, {hidden});
  }
  final_norm_ = loader.shifted_norm("model.norm", hidden);
  // Multi-token prediction layers follow the last one.
  for (std::size_t i = 0; config().announces_mtp && i < kMostMtpLayers; ++i)
    tensors.set_aside(fmt::format("model.layers.{}.", config().layers.size() + i));
  for (const char* prefix : {kQwenMtpPrefix, kMimoMtpPrefix}) tensors.set_aside(prefix);
  if (loader.has_widened_codes())
    notify(
        "quantised matrices that run as one with an unquantised one are widened to bf16, which takes more "
        "memory");
  if (loader.has_widened_bytes())
    notify(
        "8-bit weights are widened to bf16, which takes twice their memory, and their inputs are not "
        "rounded");
  is_quantised_ = loader.has_kept_format() || form.precision != Precision::kBf16;
  bytes_ = loader.pack_all();
  if (!head_) head_ = embedding_;
}

void Model::load_embedding_and_head(WeightLoader& loader, const Tensors& tensors, int vocabulary,
                                    std::optional<Precision> precision, const Notify& notify) {
  const auto table = [&](const char* module) {
    return loader.table(module, config().vocabulary, vocabulary, config().hidden, precision);
  };
  const bool tied = config().tied_head;
  const bool has_head = tensors.has("lm_head.weight");
  if (!has_head && !tied)
    fail(
        "the weights lack lm_head.weight, and tie_word_embeddings in config.json is not true; fetch both "
        "again");
  const bool only_head = tied && has_head && !tensors.has("model.embed_tokens.weight");
  WeightSource embedding = table(only_head ? "lm_head" : "model.embed_tokens");
  WeightSource head = has_head && !only_head ? table("lm_head") : embedding;
  const bool is_adapted = !embedding.lora.empty() || !head.lora.empty();
  const bool differs =
      has_head && !only_head && (!tied || embedding_ || is_adapted || !same_values(embedding, head));
  if (tied && differs && !embedding_ && !is_adapted)
    notify("config.json ties the embeddings, but lm_head.weight differs from them, so it is used");
  if (splits_head()) {
    const Slice own = head_slice(vocabulary, ranks()->tensor().rank(), ranks()->tensor().size());
    head = some_outputs(std::move(head), own.first, own.count);
  }
  if (differs || embedding_ || splits_head()) loader.defer(head_, std::move(head));
  if (!embedding_) loader.defer(embedding_, std::move(embedding));
}

std::size_t Model::expert_bytes() const {
  std::size_t bytes = 0;
  for (const LayerWeights& layer : layers_.weights)
    bytes += layer.experts ? layer.experts->expert_bytes() : 0;
  return bytes;
}

bool Model::has_w4a8_experts() const {
  return std::ranges::any_of(layers_.weights, [](const LayerWeights& layer) {
    return layer.experts && layer.experts->format() == ExpertFormat::kW4A8;
  });
}

Activations Model::make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length,
                                    int more_entries) const {
  Activations memory{
      .layers = LayerMemory(arena, layers_, max_rows, max_length, max_logit_rows + more_entries),
      .stream = arena.matrix(DType::kF32, max_rows, config().hidden),
      .logits = arena.matrix(DType::kF32, max_logit_rows, config().vocabulary)};
  if (!splits_head()) return memory;
  const int parts = ranks()->layout().tp;
  memory.own_logits =
      arena.matrix(DType::kF32, max_logit_rows, head_slice(config().vocabulary, 0, parts).count);
  memory.gathered_logits = arena.matrix(DType::kF32, parts * max_logit_rows, memory.own_logits.cols);
  return memory;
}

void Model::forward(const Batch& whole, const Caches& caches, const Activations& memory,
                    const AuxHiddenStates& taps) const {
  Backend& ops = backend();
  const std::optional<ContextSplit>& context = memory.layers.context;
  const bool splits = context && kind_ == Pass::Kind::kTarget && ranks()->round().has_prompts &&
                      context->is_worth(whole.rows.size);
  const Batch batch = splits ? context->split(whole) : whole;
  const ContextSplit* split = memory.layers.split_of(batch);
  const Matrix stream = (split != nullptr ? split->stream : memory.stream).first(batch.rows.size);
  const auto tap_after = [&](int layers) {
    for (int i = 0; i < std::ssize(taps.layers); ++i) {
      if (taps.layers[i] != layers) continue;
      const Matrix tap = taps.features.first(whole.rows.size).part(i, stream.cols);
      split != nullptr ? split->restore(stream, tap) : ops.enqueue(CopyRowsOp{stream, tap});
    }
  };
  layers_.begin_pass(kind_, batch);
  layers_.fill_rotations(batch, memory.layers);
  layers_.map_to_windows(batch, caches, memory.layers);
  ops.enqueue(EmbedOp{*embedding_, batch.rows, stream});
  if (const float gain = config().gains.embedding; gain != 1)
    ops.enqueue(ScaleAddOp{stream, gain, stream, 0});
  tap_after(0);
  for (int i = 0; i < layers_.size(); ++i) {
    layers_.run(i, stream, batch, caches, memory.layers);
    tap_after(i + 1);
  }

  if (whole.logit_rows.size == 0) return;
  if (split != nullptr) split->restore(stream, memory.stream);
  const Matrix normed = memory.layers.normed.first(whole.logit_rows.size);
  ops.enqueue(RmsNormOp{memory.stream, final_norm_, normed, {.from = whole.logit_rows}});
  predict(normed, memory);
}

void Model::serve_idly(const Activations& memory) const {
  if (kind_ == Pass::Kind::kTarget) layers_.begin_pass(kind_, {});
  layers_.serve_idly(memory.layers);
}

void Model::predict(Matrix normed, const Activations& memory) const {
  Backend& ops = backend();
  const Matrix logits = memory.logits.first(normed.rows);
  const Matrix own = splits_head() ? memory.own_logits.first(normed.rows) : logits;
  ops.enqueue(MatmulOp{normed, *head_, own.columns(0, head_->cols)});
  if (splits_head())
    ops.enqueue(ConcatGroupsOp{ranks()->tensor().all_gather(own, memory.gathered_logits), logits});
  if (const float gain = config().gains.logits; gain != 1) ops.enqueue(ScaleAddOp{logits, gain, logits, 0});
  if (config().logit_cap > 0) ops.enqueue(SoftcapOp{logits, config().logit_cap});
}

}  // namespace forerun
