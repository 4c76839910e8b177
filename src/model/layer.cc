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

Matrix Layers::attention_input(int index, Matrix stream, const LayerMemory& memory, Matrix given) const {
  if (given.data != nullptr) return given;
  const Matrix normed = memory.normed.first(stream.rows);
  backend->rms_norm(stream, weights[index].attention_norm, normed, {});
  return normed;
}

void Layers::run(int index, Matrix stream, const Batch& batch, KvCache cache, const LayerMemory& memory,
                 Matrix input) const {
  const Matrix normed = memory.normed.first(stream.rows);
  attend(index, attention_input(index, stream, memory, input), batch, batch, cache, memory, stream,
         Write::kAdd);
  backend->rms_norm(stream, weights[index].mlp_norm, normed, {});
  feed_forward(index, normed, memory, stream, Write::kAdd);
}

void Layers::attend(int index, Matrix input, const Batch& batch, const Batch& seen, KvCache cache,
                    const LayerMemory& memory, Matrix out, Write write) const {
  const KvLayer kv = cache.layer(index, config.layers[index].window);
  const Matrix projected = memory.projected.first(input.rows);
  const Matrix queries = memory.queries.first(input.rows);
  const Matrix attended = memory.attended.first(input.rows);
  backend->matmul(input, *weights[index].qkv, projected, Write::kStore);
  backend->rotate_and_store(projected, rotary_of(index, memory), kv, batch, queries);
  backend->attend(queries, kv, seen, memory.attention, attended);
  backend->matmul(attended, *weights[index].output, out, write);
}

void Layers::feed_forward(int index, Matrix input, const LayerMemory& memory, Matrix out, Write write) const {
  const Matrix inner = memory.inner.first(input.rows);
  backend->matmul(input, *weights[index].gate_up, inner, Write::kStore);
  backend->matmul(inner, *weights[index].down, out, write);
}

void Layers::store(int index, Matrix input, const Batch& batch, KvCache cache,
                   const LayerMemory& memory) const {
  KvLayer kv = cache.layer(index);
  kv.heads.queries = 0;
  const Matrix projected = memory.projected.first(input.rows).columns(0, weights[index].kv->cols);
  backend->matmul(input, *weights[index].kv, projected, Write::kStore);
  backend->rotate_and_store(projected, rotary_of(index, memory), kv, batch, memory.queries);
}

std::size_t Layers::pass_bytes() const {
  std::size_t bytes = 0;
  for (const LayerWeights& layer : weights)
    bytes += layer.qkv->bytes + layer.output->bytes + layer.gate_up->bytes + layer.down->bytes;
  return bytes;
}

Rotary Layers::rotary_of(int index, const LayerMemory& memory) const {
  return {memory.rotations[config.layers[index].rope], weights[index].query_norm, weights[index].key_norm};
}

}  // namespace forerun
