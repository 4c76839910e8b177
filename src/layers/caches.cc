#include "layers/caches.h"

#include <algorithm>

namespace forerun {

CacheLayout::CacheLayout(const ModelConfig& config, const Backend& backend) : recurrent(config.recurrent) {
  if (config.latent) backend.check_mla(config.latent->shape);
  for (const LayerConfig& layer : config.layers) {
    if (layer.is_recurrent) {
      places.push_back({.index = recurrent_layers++});
      continue;
    }
    Heads heads = config.heads_of(layer);
    heads.stride = config.latent ? config.latent->shape.cell_width() / 2 : backend.head_stride(heads);
    auto group = std::ranges::find_if(
        groups, [&](const Group& other) { return other.heads == heads && other.expires == layer.expires; });
    if (group == groups.end() || (!layer.has_kv && layer.kv_from < 0))
      group = groups.insert(groups.end(), {heads, layer.expires});
    places.push_back({static_cast<int>(group - groups.begin()), layer.has_kv ? group->layers++ : 0});
    if (layer.kv_from >= 0) places.back() = places[layer.kv_from];
  }
}

Caches CacheLayout::allocate(Arena& arena, const CacheSizes& sizes) const {
  Caches caches;
  for (const auto& [heads, expires, layers] : groups) {
    const int blocks = expires ? sizes.window_blocks : sizes.blocks;
    void* data = arena.raw(sizeof(Bf16) * KvLayer{.heads = heads}.block_size() * blocks * layers);
    caches.kv.push_back({static_cast<Bf16*>(data), heads, layers, blocks});
  }
  if (std::ranges::any_of(groups, &Group::expires))
    caches.window_blocks = arena.table<int>(sizes.slots, sizes.blocks_per_slot);
  if (recurrent_layers == 0) return caches;
  caches.recurrent = {
      recurrent, recurrent_layers, sizes.slots,
      arena.matrix(DType::kF32, sizes.slots + sizes.snapshots, recurrent_layers * recurrent.state_floats())};
  if (sizes.snapshots > 0)
    caches.recurrent.snapshot_points = arena.table<SnapshotPoint>(sizes.slots, kMaxSnapshotPoints);
  return caches;
}

}  // namespace forerun
