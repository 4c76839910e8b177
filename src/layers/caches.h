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
};

// The memory of all of a model's caches. The model does not own it, since a quantised copy drafts on its
// target's caches.
struct Caches {
  std::vector<KvCache> kv;         // by Cache::index
  DeviceTable<int> window_blocks;  // the block tables of the sliding-window layers whose KV expires
  RecurrentCache recurrent;
};

// Where one layer's KV lies.
struct KvLocation {
  int cache = 0;
  int layer = 0;
  // The layer has blocks of its own, which the scheduler frees once they have left the sliding window.
  bool expires = false;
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
    bool operator==(const Shape&) const = default;
  } shape;

  void allocate(Arena& arena, const Backend& backend, const CacheSizes& sizes, Caches& caches) const override;
  void commit(const Forward& f, DeviceSpan<Outcome> outcomes) const override;
};

// A paged cache whose cells are plain rows: MLA's latent vector, its rotated key and the indexer's key.
struct MlaCache final : Cache {
  struct Shape {
    int cell_width;
    bool operator==(const Shape&) const = default;
  } shape;

  void allocate(Arena& arena, const Backend& backend, const CacheSizes& sizes, Caches& caches) const override;
  void commit(const Forward& f, DeviceSpan<Outcome> outcomes) const override;
};

}  // namespace forerun
