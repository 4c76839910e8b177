#include "models/layer.h"

#include <algorithm>
#include <utility>

#include "layers/weight_loader.h"

namespace forerun {

namespace {

Batch in_windows(Batch batch, const Caches& caches, const LayerMemory& memory) {
  batch.rows = memory.windowed.rows.first(batch.rows.size);
  batch.near_cells = memory.windowed.near_cells;
  batch.blocks = caches.window_blocks;
  return batch;
}

}  // namespace

LayerMemory::LayerMemory(Arena& arena, const Layers& layers, int max_rows, int max_length, int entries)
    : attention{.max_rows = max_rows, .max_length = max_length} {
  Backend& backend = *layers.backend;
  const ModelConfig& config = layers.config;
  const BackendTraits& traits = backend.traits();
  for (const Rope& rope : config.ropes)
    rotations.push_back(arena.matrix(DType::kF32, max_rows, 2 * static_cast<int>(rope.frequencies.size())));
  normed = arena.matrix(traits.activations, max_rows, config.hidden);
  for (const LayerConfig& layer : config.layers) {
    while (std::ssize(inner) < layer.inner_factor)
      inner.push_back(
          arena.matrix(traits.activations, max_rows, config.inner * (static_cast<int>(inner.size()) + 1)));
  }
  if (layers.wiring) scratch = layers.wiring->make_scratch(arena, layers, max_rows);
  if (config.expiring_window() > 0)
    windowed = {.rows = arena.span<Row>(max_rows), .near_cells = arena.table<int>(max_rows, kNearKeys)};
  if (const int count = config.recurrent_layers(); count > 0)
    recurrent = {arena, traits.activations, config.recurrent, count, max_rows, entries};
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
  Heads most;
  std::size_t scratch_bytes = 0;
  for (const CacheLayout::Group& group : layers.layout.groups) {
    const Heads heads = group.heads;
    most = {heads.queries, std::max(most.kv, heads.kv), std::max(most.width, heads.width),
            std::max(most.stride, heads.stride)};
    scratch_bytes = std::max(scratch_bytes, backend.attention_scratch_bytes(heads, attention));
  }
  projected = arena.matrix(DType::kF32, max_rows,
                           ((config.gates_attention ? 2 : 1) * most.queries + 2 * most.kv) * most.width);
  queries = arena.matrix(traits.queries, max_rows, most.queries * most.stride);
  for (const CacheLayout::Group& group : layers.layout.groups)
    attended.push_back(arena.matrix(traits.activations, max_rows, group.heads.queries * group.heads.width));
  attention.scratch = arena.raw(scratch_bytes);
}

Layers::Layers(Backend& own, ModelConfig shape, Arena& vectors, Ranks* among)
    : backend(&own),
      ranks(among),
      shard(ranks != nullptr ? std::optional(Shard(shape, ranks->layout(), ranks->rank())) : std::nullopt),
      config(shard ? shard->narrow(std::move(shape)) : std::move(shape)),
      layout(config, own),
      weights(config.layers.size()) {
  for (const Rope& rope : config.ropes) frequencies.push_back(vectors.copy_of(rope.frequencies));
}

void Layers::map_to_windows(const Batch& batch, const Caches& caches, const LayerMemory& memory) const {
  if (memory.windowed.rows.size > 0)
    backend->enqueue(MapToWindowBlocksOp{batch, in_windows(batch, caches, memory)});
}

void Layers::fill_rotations(const Batch& batch, const LayerMemory& memory) const {
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    const auto fill = [&](DeviceSpan<Row> rows, Matrix out) {
      backend->enqueue(RopeTableOp{rows, frequencies[i], config.ropes[i].magnitude, out});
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
      layer.experts->run_among(*ranks, *backend, {memory.normed.first(0), memory.normed.first(0)}, {}, {},
                               memory.experts, memory.sums);
  }
}

template <class Product>
void Layers::all_reduce(const LayerMemory& memory, Matrix out, Write write, Product product) const {
  if (ranks == nullptr || ranks->layout().tp == 1) return product(out, write);
  product(memory.sums.part.first(out.rows), Write::kStore);
  ranks->tensor().all_reduce(memory.sums, out, write);
}

Matrix Layers::attention_input(int index, Matrix stream, const LayerMemory& memory, Matrix given) const {
  if (given.data != nullptr) return given;
  const Matrix normed = memory.normed.first(stream.rows);
  backend->enqueue(RmsNormOp{stream, weights[index].attention_norm, normed});
  return normed;
}

void Layers::run(int index, Matrix stream, const Batch& batch, const Caches& caches,
                 const LayerMemory& memory, Matrix input) const {
  if (wiring) return wiring->run(*this, index, stream, batch, caches, memory);
  const Matrix normed = memory.normed.first(stream.rows);
  const bool has_gain = config.gains.branches != 1;
  attend(index, attention_input(index, stream, memory, input), batch, batch, caches, memory,
         has_gain ? memory.branch.first(stream.rows) : stream, has_gain ? Write::kStore : Write::kAdd);
  if (has_gain) backend->enqueue(ScaleAddOp{memory.branch, config.gains.branches, stream, 1});
  const LayerWeights& layer = weights[index];
  backend->enqueue(RmsNormOp{stream, layer.mlp_norm, normed});
  if (!layer.experts) return feed_forward(index, normed, memory, stream, Write::kAdd);
  mix_experts(index, {normed, normed}, batch, memory, stream);
  if (!layer.experts->has_shared()) return;
  all_reduce(memory, stream, Write::kAdd, [&](Matrix to, Write how) {
    layer.experts->run_shared(*backend, normed, memory.experts, to, how);
  });
}

void Layers::attend(int index, Matrix input, const Batch& batch, const Batch& seen, const Caches& caches,
                    const LayerMemory& memory, Matrix out, Write write) const {
  const LayerWeights& layer = weights[index];
  const auto [group, place] = layout.places[index];
  if (layer.recurrent) {
    return all_reduce(memory, out, write, [&, place = place](Matrix to, Write how) {
      layer.recurrent->run(*backend, input, batch, caches.recurrent, place, memory.recurrent, to, how);
    });
  }
  if (layer.latent) {
    store(index, input, batch, caches, memory);
    return all_reduce(memory, out, write, [&](Matrix to, Write how) {
      layer.latent->attend(latent_pass(index, seen, caches, memory), input, to, how);
    });
  }
  const LayerConfig& own = config.layers[index];
  const KvLayer kv = kv_of(index, caches);
  const Matrix projected = memory.projected.first(input.rows).columns(0, layer.qkv->cols);
  const Matrix queries = memory.queries.first(input.rows);
  const Matrix attended = memory.attended[group].first(input.rows);
  KvLayer stored = kv;
  if (!own.has_kv) stored.heads.kv = 0;
  backend->enqueue(MatmulOp{input, *layer.qkv, projected});
  backend->enqueue(RopeAndStoreKvOp{projected, rotary_of(index, memory), stored,
                                    own.expires ? in_windows(batch, caches, memory) : batch, queries});
  if (const ContextSplit* split = memory.split_of(batch); split != nullptr && own.has_kv) {
    stored.heads.queries = 0;
    Rotary rotary = rotary_of(index, memory);
    rotary.rotations = split->rotations[own.rope];
    backend->enqueue(
        RopeAndStoreKvOp{split->gather(projected, attended.cols, 2 * kv.heads.kv * kv.heads.width),
                         rotary,
                         stored,
                         {.rows = split->all_rows(batch)},
                         {}});
  }
  backend->enqueue(AttentionOp{queries, kv, own.expires ? in_windows(seen, caches, memory) : seen,
                               memory.attention, attended});
  if (config.gates_attention)
    backend->enqueue(SigmoidGateOp{attended, projected, projected.cols - attended.cols, 1});
  all_reduce(memory, out, write,
             [&](Matrix to, Write how) { backend->enqueue(MatmulOp{attended, *layer.output, to, how}); });
}

void Layers::feed_forward(int index, Matrix input, const LayerMemory& memory, Matrix out, Write write) const {
  const Matrix inner = memory.inner[config.layers[index].inner_factor - 1].first(input.rows);
  backend->enqueue(MatmulOp{input, *weights[index].gate_up, inner});
  all_reduce(memory, out, write,
             [&](Matrix to, Write how) { backend->enqueue(MatmulOp{inner, *weights[index].down, to, how}); });
}

void Layers::mix_experts(int index, ExpertInputs inputs, const Batch& batch, const LayerMemory& memory,
                         Matrix sum) const {
  const Experts& experts = *weights[index].experts;
  ranks != nullptr ? experts.run_among(*ranks, *backend, inputs, sum, batch, memory.experts, memory.sums)
                   : experts.run(*backend, inputs, sum, batch.rows, memory.experts);
}

void Layers::store(int index, Matrix input, const Batch& batch, const Caches& caches,
                   const LayerMemory& memory) const {
  if (const auto& latent = weights[index].latent)
    return latent->store(latent_pass(index, batch, caches, memory), input);
  KvLayer kv = kv_of(index, caches);
  kv.heads.queries = 0;
  const Matrix projected = memory.projected.first(input.rows).columns(0, weights[index].kv->cols);
  backend->enqueue(MatmulOp{input, *weights[index].kv, projected});
  backend->enqueue(RopeAndStoreKvOp{projected, rotary_of(index, memory), kv, batch, memory.queries});
}

void Layers::commit(const Caches& caches, const Batch& batch, const LayerMemory& memory,
                    DeviceSpan<Outcome> outcomes) const {
  for (std::size_t i = 0; i < caches.kv.size(); ++i) {
    const KvCache cache = caches.kv[i];
    if (config.latent) {
      backend->enqueue(MlaMoveKvOp{batch, outcomes, cache.cells(0), cache.layers,
                                   cache.layer(0).block_size() * cache.blocks});
    } else {
      backend->enqueue(
          MoveKvOp{cache, layout.groups[i].expires ? in_windows(batch, caches, memory) : batch, outcomes});
    }
  }
  if (layout.recurrent_layers > 0)
    DeltaNet::commit(*backend, batch, caches.recurrent, memory.recurrent, outcomes);
}

std::size_t Layers::pass_bytes() const {
  std::size_t bytes = wiring ? wiring->pass_bytes() : 0;
  for (const LayerWeights& layer : weights) {
    bytes += bytes_of({&layer.qkv, &layer.output, &layer.gate_up, &layer.down}) +
             (layer.latent ? layer.latent->pass_bytes() : 0) +
             (layer.recurrent ? layer.recurrent->pass_bytes() : 0) +
             (layer.experts ? layer.experts->pass_bytes() : 0);
  }
  return bytes;
}

LatentPass Layers::latent_pass(int index, const Batch& batch, const Caches& caches,
                               const LayerMemory& memory) const {
  const LayerConfig& layer = config.layers[index];
  return {*backend,
          batch,
          memory.rotations[layer.rope],
          caches.kv[0].cells(index),
          memory.latent,
          memory.attention,
          layer.window,
          memory.split_of(batch),
          layer.rope};
}

KvLayer Layers::kv_of(int index, const Caches& caches) const {
  const auto [group, place] = layout.places[index];
  KvLayer kv = caches.kv[group].layer(place, config.layers[index].window);
  kv.sinks = weights[index].sinks;
  return kv;
}

Rotary Layers::rotary_of(int index, const LayerMemory& memory) const {
  return {memory.rotations[config.layers[index].rope], weights[index].query_norm, weights[index].key_norm,
          weights[index].value_norm};
}

}  // namespace forerun
