#include "model/model.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/fail.h"
#include "model/weight_loader.h"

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

}  // namespace

Model::Model(Backend& backend, ModelConfig shape, Tensors& tensors, const Notify& notify,
             const ModelForm& form)
    : vectors_(backend), layers_(backend, std::move(shape), vectors_), embedding_(form.embedding) {
  WeightLoader loader(layers_, tensors, vectors_, form.precision);
  const int hidden = config().hidden;
  const int vocabulary = form.vocabulary > 0 ? form.vocabulary : config().vocabulary;
  load_embedding_and_head(loader, tensors, vocabulary, notify);
  layers_.config.vocabulary = vocabulary;
  for (std::size_t i = 0; i < layers_.weights.size(); ++i) {
    const std::string prefix = fmt::format("model.layers.{}.", i);
    layers_.weights[i].attention_norm = loader.shifted_norm(prefix + "input_layernorm", hidden);
    loader.layer(prefix, {hidden}, layers_.weights[i]);
  }
  final_norm_ = loader.shifted_norm("model.norm", hidden);
  // Multi-token prediction layers follow the last one.
  for (std::size_t i = 0; config().announces_mtp && i < kMostMtpLayers; ++i)
    tensors.set_aside(fmt::format("model.layers.{}.", config().layers.size() + i));
  tensors.set_aside("model.mtp_layers.");
  if (loader.has_widened_bytes())
    notify(
        "8-bit weights are widened to bf16, which takes twice their memory, and their inputs are not "
        "rounded");
  bytes_ = loader.pack_all();
  if (!head_) head_ = embedding_;
}

void Model::load_embedding_and_head(WeightLoader& loader, const Tensors& tensors, int vocabulary,
                                    const Notify& notify) {
  const auto table = [&](const char* module) {
    return loader.table(module, config().vocabulary, vocabulary, config().hidden);
  };
  const bool tied = config().tied_head;
  const bool has_head = tensors.has("lm_head.weight");
  if (!has_head && !tied)
    fail(
        "the weights lack lm_head.weight, and tie_word_embeddings in config.json is not true; fetch both "
        "again");
  const bool only_head = tied && has_head && !tensors.has("model.embed_tokens.weight");
  WeightSource embedding = table(only_head ? "lm_head" : "model.embed_tokens");
  if (embedding_) return loader.defer(head_, has_head ? table("lm_head") : embedding);
  if (has_head && !only_head) {
    WeightSource head = table("lm_head");
    if (!tied || !same_values(embedding, head)) {
      if (tied)
        notify("config.json ties the embeddings, but lm_head.weight differs from them, so it is used");
      loader.defer(head_, std::move(head));
    }
  }
  loader.defer(embedding_, std::move(embedding));
}

std::size_t Model::expert_bytes() const {
  std::size_t bytes = 0;
  for (const LayerWeights& layer : layers_.weights)
    bytes += layer.experts ? layer.experts->expert_bytes() : 0;
  return bytes;
}

Activations Model::make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length) const {
  return {.layers = LayerMemory(arena, backend(), config(), max_rows, max_length),
          .stream = arena.matrix(DType::kF32, max_rows, config().hidden),
          .logits = arena.matrix(DType::kF32, max_logit_rows, config().vocabulary)};
}

void Model::forward(const Batch& batch, KvCache cache, const Activations& memory, const Taps& taps) const {
  Backend& ops = backend();
  const Matrix stream = memory.stream.first(batch.rows.size);
  const auto tap_after = [&](int layers) {
    for (int i = 0; i < std::ssize(taps.layers); ++i) {
      if (taps.layers[i] == layers)
        ops.rms_norm(stream, {}, taps.features.first(stream.rows).part(i, stream.cols), {});
    }
  };
  layers_.fill_rotations(batch, memory.layers);
  ops.embed(*embedding_, batch.rows, stream);
  const Gains& gains = config().gains;
  if (gains.embedding != 1) ops.run_teams(Blend{stream, gains.embedding, stream, 0}, Piece::count(stream));
  tap_after(0);
  for (int i = 0; i < cache.layers; ++i) {
    layers_.run(i, stream, batch, cache, memory.layers);
    tap_after(i + 1);
  }

  if (batch.logit_rows.size == 0) return;
  const Matrix normed = memory.layers.normed.first(batch.logit_rows.size);
  ops.rms_norm(stream, final_norm_, normed, {.from = batch.logit_rows});
  const Matrix logits = memory.logits.first(normed.rows);
  ops.matmul(normed, *head_, logits, Write::kStore);
  if (gains.logits != 1) ops.run_teams(Blend{logits, gains.logits, logits, 0}, Piece::count(logits));
}

}  // namespace forerun
