#include "model/layer.h"

#include <utility>

#include "model/weight_loader.h"

namespace forerun {

LayerMemory::LayerMemory(Arena& arena, const Layers& layers, int max_rows, int max_length)
    : attention{.max_rows = max_rows, .max_length = max_length} {
  Backend& backend = *layers.backend;
  const ModelConfig& config = layers.config;
  const BackendTraits& traits = backend.traits();
  const Heads heads = config.heads;
  for (std::size_t i = 0; i < config.ropes.size(); ++i)
    rotations.push_back(arena.matrix(DType::kF32, max_rows, heads.width));
  normed = arena.matrix(traits.activations, max_rows, config.hidden);
  inner = arena.matrix(traits.activations, max_rows, config.inner);
  if (config.gains.branches != 1) branch = arena.matrix(DType::kF32, max_rows, config.hidden);
  if (config.expert_parameters() > 0) experts = {arena, traits.activations, config, max_rows, layers.ranks};
  if (const Ranks* ranks = layers.ranks) {
    sums = {arena, max_rows, config.hidden, ranks->layout().ranks()};
    if (ranks->layout().cp > 1) context.emplace(arena, backend, ranks->context(), config, max_rows);
  }
  if (config.latent) {
    latent = {arena, traits.activations, *config.latent, max_rows, max_length};
    attention.scratch = arena.raw(backend.attention_scratch_bytes({}, attention));
    return;
  }
  projected = arena.matrix(DType::kF32, max_rows, (heads.queries + 2 * heads.kv) * heads.width);
  queries = arena.matrix(traits.queries, max_rows, heads.queries * heads.stride);
  attended = arena.matrix(traits.activations, max_rows, heads.queries * heads.width);
  attention.scratch = arena.raw(backend.attention_scratch_bytes(heads, attention));
}

Layers::Layers(Backend& own, ModelConfig shape, Arena& vectors, Ranks* among)
    : backend(&own), ranks(among), config(std::move(shape)), weights(config.layers.size()) {
  if (ranks != nullptr) config = shard.emplace(config, ranks->layout(), ranks->rank()).narrow(config);
  if (config.latent) own.check_latent(config.latent->shape);
  config.heads.stride = config.latent ? config.latent->shape.cell_width() / 2 : own.head_stride(config.heads);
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
    const auto fill = [&](DeviceSpan<Row> rows, Matrix out) {
      backend->run(FillRotations{rows, frequencies[i], config.ropes[i].magnitude, out},
                   rows.size * frequencies[i].size);
    };
    fill(batch.rows, memory.rotations[i]);
    if (const ContextSplit* split = memory.split_of(batch)) fill(split->all_rows(batch), split->rotations[i]);
  }
}

void Layers::begin_pass(Pass::Kind kind, const Batch& batch) const {
  if (ranks != nullptr && config.expert_parameters() > 0)
    ranks->begin_pass(kind, batch.rows.size, batch.is_split);
}

void Layers::serve_idly(const LayerMemory& memory) const {
  for (const LayerWeights& layer : weights) {
    if (layer.experts)
      layer.experts->run_among(*ranks, *backend, memory.normed.first(0), {}, {}, memory.experts, memory.sums);
  }
}

template <class Product>
void Layers::add_up(const LayerMemory& memory, Matrix out, Write write, Product product) const {
  if (ranks == nullptr || ranks->layout().tp == 1) return product(out, write);
  product(memory.sums.part.first(out.rows), Write::kStore);
  ranks->tensor().add_up(memory.sums, out, write);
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
  const bool has_gain = config.gains.branches != 1;
  attend(index, attention_input(index, stream, memory, input), batch, batch, cache, memory,
         has_gain ? memory.branch.first(stream.rows) : stream, has_gain ? Write::kStore : Write::kAdd);
  if (has_gain)
    backend->run_teams(Blend{memory.branch, config.gains.branches, stream, 1}, Piece::count(stream));
  const LayerWeights& layer = weights[index];
  backend->rms_norm(stream, layer.mlp_norm, normed, {});
  if (!layer.experts) return feed_forward(index, normed, memory, stream, Write::kAdd);
  ranks != nullptr
      ? layer.experts->run_among(*ranks, *backend, normed, stream, batch, memory.experts, memory.sums)
      : layer.experts->run(*backend, normed, stream, batch.rows, memory.experts);
  if (!layer.experts->has_shared()) return;
  add_up(memory, stream, Write::kAdd,
         [&](Matrix to, Write how) { layer.experts->run_shared(*backend, normed, memory.experts, to, how); });
}

void Layers::attend(int index, Matrix input, const Batch& batch, const Batch& seen, KvCache cache,
                    const LayerMemory& memory, Matrix out, Write write) const {
  if (const auto& latent = weights[index].latent) {
    store(index, input, batch, cache, memory);
    return add_up(memory, out, write, [&](Matrix to, Write how) {
      latent->attend(latent_pass(index, seen, cache, memory), input, to, how);
    });
  }
  const KvLayer kv = cache.layer(index, config.layers[index].window);
  const Matrix projected = memory.projected.first(input.rows);
  const Matrix queries = memory.queries.first(input.rows);
  const Matrix attended = memory.attended.first(input.rows);
  backend->matmul(input, *weights[index].qkv, projected, Write::kStore);
  backend->rotate_and_store(projected, rotary_of(index, memory), kv, batch, queries);
  if (const ContextSplit* split = memory.split_of(batch)) {
    KvLayer others = kv;
    others.heads.queries = 0;
    Rotary rotary = rotary_of(index, memory);
    rotary.rotations = split->rotations[config.layers[index].rope];
    const int first = kv.heads.queries * kv.heads.width;
    backend->rotate_and_store(split->gather(projected, first, projected.cols - first), rotary, others,
                              {.rows = split->all_rows(batch)}, {});
  }
  backend->attend(queries, kv, seen, memory.attention, attended);
  add_up(memory, out, write,
         [&](Matrix to, Write how) { backend->matmul(attended, *weights[index].output, to, how); });
}

void Layers::feed_forward(int index, Matrix input, const LayerMemory& memory, Matrix out, Write write) const {
  const Matrix inner = memory.inner.first(input.rows);
  backend->matmul(input, *weights[index].gate_up, inner, Write::kStore);
  add_up(memory, out, write,
         [&](Matrix to, Write how) { backend->matmul(inner, *weights[index].down, to, how); });
}

void Layers::store(int index, Matrix input, const Batch& batch, KvCache cache,
                   const LayerMemory& memory) const {
  if (const auto& latent = weights[index].latent)
    return latent->store(latent_pass(index, batch, cache, memory), input);
  KvLayer kv = cache.layer(index);
  kv.heads.queries = 0;
  const Matrix projected = memory.projected.first(input.rows).columns(0, weights[index].kv->cols);
  backend->matmul(input, *weights[index].kv, projected, Write::kStore);
  backend->rotate_and_store(projected, rotary_of(index, memory), kv, batch, memory.queries);
}

void Layers::move_kv(KvCache cache, const Batch& batch, DeviceSpan<Outcome> outcomes) const {
  if (!config.latent) return backend->move_kv(cache, batch, outcomes);
  backend->run_teams(MoveLatents{batch, outcomes, cache.cells(0), cache.layer(0).block_size() * cache.blocks},
                     cache.layers * batch.runs.size);
}

std::size_t Layers::pass_bytes() const {
  std::size_t bytes = 0;
  for (const LayerWeights& layer : weights) {
    bytes += bytes_of({&layer.qkv, &layer.output, &layer.gate_up, &layer.down}) +
             (layer.latent ? layer.latent->pass_bytes() : 0) +
             (layer.experts ? layer.experts->pass_bytes() : 0);
  }
  return bytes;
}

LatentPass Layers::latent_pass(int index, const Batch& batch, KvCache cache,
                               const LayerMemory& memory) const {
  const LayerConfig& layer = config.layers[index];
  return {*backend,         batch,        memory.rotations[layer.rope], cache.cells(index), memory.latent,
          memory.attention, layer.window, memory.split_of(batch),       layer.rope};
}

Rotary Layers::rotary_of(int index, const LayerMemory& memory) const {
  return {memory.rotations[config.layers[index].rope], weights[index].query_norm, weights[index].key_norm};
}

}  // namespace forerun
