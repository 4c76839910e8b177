#include "model/layer.h"

#include <utility>

namespace forerun {

LayerMemory::LayerMemory(Arena& arena, const Backend& backend, const ModelConfig& config, int max_rows,
                         int max_length)
    : attention{.max_rows = max_rows, .max_length = max_length} {
  const BackendTraits& traits = backend.traits();
  const Heads heads = config.heads;
  for (std::size_t i = 0; i < config.ropes.size(); ++i)
    rotations.push_back(arena.matrix(DType::kF32, max_rows, heads.width));
  normed = arena.matrix(traits.activations, max_rows, config.hidden);
  projected = arena.matrix(DType::kF32, max_rows, (heads.queries + 2 * heads.kv) * heads.width);
  queries = arena.matrix(traits.queries, max_rows, heads.queries * heads.stride);
  attended = arena.matrix(traits.activations, max_rows, heads.queries * heads.width);
  inner = arena.matrix(traits.activations, max_rows, config.inner);
  attention.scratch = arena.raw(backend.attention_scratch_bytes(heads, attention));
}

Layers::Layers(Backend& own, ModelConfig shape, Arena& vectors)
    : backend(&own), config(std::move(shape)), weights(config.layers.size()) {
  config.heads.stride = own.head_stride(config.heads);
  for (const Rope& rope : config.ropes) frequencies.push_back(vectors.copy_of(rope.frequencies));
}

KvCache Layers::make_cache(Arena& arena, int blocks) const {
  KvCache cache{.heads = config.heads, .layers = static_cast<int>(weights.size()), .blocks = blocks};
  cache.data = static_cast<Bf16*>(
      arena.raw(sizeof(Bf16) * KvLayer{.heads = cache.heads}.block_size() * blocks * cache.layers));
  return cache;
}

void Layers::fill_rotations(const Batch& batch, const LayerMemory& memory) const {
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    backend->run(FillRotations{batch.rows, frequencies[i], config.ropes[i].magnitude, memory.rotations[i]},
                 batch.rows.size * frequencies[i].size);
  }
}

void Layers::run(int index, Matrix stream, const Batch& batch, KvCache cache, const LayerMemory& memory,
                 Matrix input) const {
  Backend& ops = *backend;
  const LayerWeights& layer = weights[index];
  const KvLayer kv = cache.layer(index, config.layers[index].window);
  const Rotary rotary{memory.rotations[config.layers[index].rope], layer.query_norm, layer.key_norm};
  const Matrix normed = memory.normed.first(stream.rows);
  const Matrix projected = memory.projected.first(stream.rows);
  const Matrix queries = memory.queries.first(stream.rows);
  const Matrix attended = memory.attended.first(stream.rows);
  const Matrix inner = memory.inner.first(stream.rows);

  if (input.data == nullptr) ops.rms_norm(stream, layer.attention_norm, input = normed, {});
  ops.matmul(input, *layer.qkv, projected, Write::kStore);
  ops.rotate_and_store(projected, rotary, kv, batch, queries);
  ops.attend(queries, kv, batch, memory.attention, attended);
  ops.matmul(attended, *layer.output, stream, Write::kAdd);
  ops.rms_norm(stream, layer.mlp_norm, normed, {});
  ops.matmul(normed, *layer.gate_up, inner, Write::kStore);
  ops.matmul(inner, *layer.down, stream, Write::kAdd);
}

}  // namespace forerun
