#include "model/model.h"

#include <utility>

namespace forerun {
namespace {

ModelConfig with_head_stride(ModelConfig config, const Backend& backend) {
  config.heads.stride = backend.head_stride(config.heads);
  return config;
}

}  // namespace

Model::Model(Backend& backend, ModelConfig config, Tensors& tensors, const Notify& notify)
    : backend_(&backend),
      config_(with_head_stride(std::move(config), backend)),
      weights_(load_weights(backend, config_, tensors, notify)) {}

Activations Model::make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length) const {
  const BackendTraits& traits = backend_->traits();
  const Heads heads = config_.heads;
  Activations memory{
      .stream = arena.matrix(DType::kF32, max_rows, config_.hidden),
      .normed = arena.matrix(traits.activations, max_rows, config_.hidden),
      .projected = arena.matrix(DType::kF32, max_rows, (heads.queries + 2 * heads.kv) * heads.width),
      .queries = arena.matrix(traits.queries, max_rows, heads.queries * heads.stride),
      .attended = arena.matrix(traits.activations, max_rows, heads.queries * heads.width),
      .inner = arena.matrix(traits.activations, max_rows, config_.inner),
      .logits = arena.matrix(DType::kF32, max_logit_rows, config_.vocabulary),
      .attention = {.max_rows = max_rows, .max_length = max_length}};
  memory.attention.scratch = arena.raw(backend_->attention_scratch_bytes(heads, memory.attention));
  for (std::size_t i = 0; i < config_.ropes.size(); ++i)
    memory.rotations.push_back(arena.matrix(DType::kF32, max_rows, heads.width));
  return memory;
}

KvCache Model::make_cache(Arena& arena, int blocks) const {
  KvCache cache{.heads = config_.heads, .layers = static_cast<int>(config_.layers.size()), .blocks = blocks};
  cache.data = static_cast<Bf16*>(
      arena.raw(sizeof(Bf16) * KvLayer{.heads = cache.heads}.block_size() * blocks * cache.layers));
  return cache;
}

Matrix Model::forward(const Batch& batch, KvCache cache, const Activations& memory) const {
  Backend& ops = *backend_;
  const int rows = batch.rows.size;
  const Matrix stream = memory.stream.first(rows);
  const Matrix normed = memory.normed.first(rows);
  const Matrix projected = memory.projected.first(rows);
  const Matrix queries = memory.queries.first(rows);
  const Matrix attended = memory.attended.first(rows);
  const Matrix inner = memory.inner.first(rows);

  for (std::size_t i = 0; i < config_.ropes.size(); ++i) {
    const DeviceSpan<float> frequencies = weights_.frequencies[i];
    ops.run(FillRotations{batch.rows, frequencies, config_.ropes[i].magnitude, memory.rotations[i]},
            rows * frequencies.size);
  }
  ops.embed(*weights_.embedding, batch.rows, stream);
  for (int i = 0; i < cache.layers; ++i) {
    const LayerWeights& layer = weights_.layers[i];
    const KvLayer kv = cache.layer(i, config_.layers[i].window);
    const Rotary rotary{memory.rotations[config_.layers[i].rope], layer.query_norm, layer.key_norm};
    ops.rms_norm(stream, layer.attention_norm, normed, {});
    ops.matmul(normed, *layer.qkv, projected, Write::kStore);
    ops.rotate_and_store(projected, rotary, kv, batch, queries);
    ops.attend(queries, kv, batch, memory.attention, attended);
    ops.matmul(attended, *layer.output, stream, Write::kAdd);
    ops.rms_norm(stream, layer.mlp_norm, normed, {});
    ops.matmul(normed, *layer.gate_up, inner, Write::kStore);
    ops.matmul(inner, *layer.down, stream, Write::kAdd);
  }

  const Matrix logits = memory.logits.first(batch.logit_rows.size);
  if (logits.rows == 0) return logits;
  ops.rms_norm(stream, weights_.final_norm, normed.first(logits.rows), batch.logit_rows);
  ops.matmul(normed.first(logits.rows), *weights_.head, logits, Write::kStore);
  return logits;
}

}  // namespace forerun
