#include "layers/caches.h"

#include "layers/forward.h"

namespace forerun {
namespace {

KvCache allocate_blocks(Arena& arena, Heads heads, int layers, KvLocation kind, const CacheSizes& sizes,
                        Caches& caches) {
  const int blocks = kind.expires      ? sizes.window_blocks
                     : kind.is_sharded ? sizes.blocks / sizes.shard.count + KvShard::spare_blocks(sizes.slots)
                                       : sizes.blocks;
  const std::size_t bytes = sizeof(Bf16) * KvLayer{.heads = heads}.block_size();
  void* data = arena.raw(bytes * blocks * layers);
  (kind.is_sharded ? caches.sharded_regions : caches.regions)
      .push_back({kind.expires ? kWindowEntry : kBlockEntry, data, bytes, layers, bytes * blocks});
  return {static_cast<Bf16*>(data), heads, layers, blocks};
}

}  // namespace

void PagedKvCache::allocate(Arena& arena, const Backend& backend, const CacheSizes& sizes,
                            Caches& caches) const {
  Heads heads = shape.heads;
  heads.stride = backend.head_stride(heads);
  caches.kv[index] = allocate_blocks(
      arena, heads, layers, {.expires = shape.expires, .is_sharded = shape.is_sharded}, sizes, caches);
}

void PagedKvCache::commit(const Forward& f, DeviceSpan<Outcome> outcomes) const {
  f.enqueue(MoveKvOp{f.caches.kv[index], shape.expires ? f.in_window_blocks(f.batch) : f.batch, outcomes,
                     shape.is_sharded ? f.caches.shard : KvShard{}});
}

void MlaCache::allocate(Arena& arena, const Backend& /*backend*/, const CacheSizes& sizes,
                        Caches& caches) const {
  caches.kv[index] = allocate_blocks(arena, {.kv = 1, .stride = shape.cell_width / 2}, layers,
                                     {.is_sharded = shape.is_sharded}, sizes, caches);
}

void MlaCache::commit(const Forward& f, DeviceSpan<Outcome> outcomes) const {
  const KvCache cache = f.caches.kv[index];
  f.enqueue(MlaMoveKvOp{f.batch,
                        outcomes,
                        cache.cells(0),
                        layers,
                        cache.layer(0).block_size() * cache.blocks,
                        {},
                        shape.is_sharded ? f.caches.shard : KvShard{}});
}

}  // namespace forerun
