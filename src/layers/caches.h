#pragma once

#include <vector>

#include "backend/arena.h"

// What layers keep of earlier tokens: the paged KV cache, MLA's latent cache, and recurrent state.
namespace forerun {

struct Forward;

struct CacheSizes {
  int blocks;
  int slots = 0;
  // Drafters leave these at 0.
  int blocks_per_slot = 0;
  int window_blocks = 0;
  int snapshots = 0;
  // Sharded caches have 1 / shard.count of `blocks`, and spare cells.
  KvShard shard;
};

// The cache of DeepSeek-V4's layers of one compression ratio. Each table has the cells of all those layers.
struct CompressedCells {
  // Attention's keys: the tokens of the sliding window, then the entries of tree nodes, then the stored
  // entries.
  DeviceTable<Bf16> keys;
  DeviceTable<Bf16> inputs;  // the compressors' inputs, for the tokens of the window
  int token_cells = 0;       // this and `key_cells` are those of one layer
  int key_cells = 0;
};

// The memory of all of a model's caches. The model does not own it, since a quantised copy drafts on its
// target's caches.
struct Caches {
  Caches() = default;
  explicit Caches(std::size_t count) : kv(count), compressed(count), recurrent_parts(count) {}

  // These three are by Cache::index. A cache uses one of them.
  std::vector<KvCache> kv;
  std::vector<CompressedCells> compressed;
  std::vector<RecurrentCache> recurrent_parts;  // each has some columns of recurrent.states

  DeviceTable<int> window_blocks;  // the block tables of the sliding-window layers whose KV expires
  RecurrentCache recurrent;        // the states of all recurrent layers, for snapshots; it has no shape

  KvShard shard;
  DeviceTable<int> shard_blocks;  // the block tables of the sharded caches

  // Where the prefix cache's entries lie. A region has blocks of kBlockTokens cells.
  std::vector<CacheRegion> regions;
  std::vector<CacheRegion> sharded_regions;
};

// Where one layer's KV lies.
struct KvLocation {
  int cache = 0;
  int layer = 0;
  // The layer has blocks of its own, which the scheduler frees once they have left the sliding window.
  bool expires = false;
  bool is_sharded = false;  // see KvShard
};

// One cache for all layers of equal shape, so that one launch commits them all.
class Cache {
 public:
  virtual ~Cache() = default;

  virtual void allocate(Arena& arena, const Backend& backend, const CacheSizes& sizes,
                        Caches& caches) const = 0;
  // After verification: leaves the cache as if only the accepted tokens had run.
  virtual void commit(const Forward& f, DeviceSpan<Outcome> outcomes) const = 0;

  int index = 0;  // among the model's caches
  int layers = 0;
};

// Commits by moving the accepted nodes' cells.
struct PagedKvCache final : Cache {
  struct Shape {
    Heads heads;
    bool expires;
    bool is_sharded;
    bool operator==(const Shape&) const = default;
  } shape;

  void allocate(Arena& arena, const Backend& backend, const CacheSizes& sizes, Caches& caches) const override;
  void commit(const Forward& f, DeviceSpan<Outcome> outcomes) const override;
};

// A paged cache whose cells are plain rows: MLA's latent vector, its rotated key and the indexer's key.
struct MlaCache final : Cache {
  struct Shape {
    int cell_width;
    bool is_sharded = false;
    bool operator==(const Shape&) const = default;
  } shape;

  void allocate(Arena& arena, const Backend& backend, const CacheSizes& sizes, Caches& caches) const override;
  void commit(const Forward& f, DeviceSpan<Outcome> outcomes) const override;
};

}  // namespace forerun
