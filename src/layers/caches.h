#pragma once

#include <vector>

#include "backend/arena.h"
#include "models/config.h"

// What a model's layers keep of earlier tokens.
namespace forerun {

struct CacheSizes {
  int blocks;
  int slots = 0;
  // These only for a target.
  int blocks_per_slot = 0;
  int window_blocks = 0;
  int snapshots = 0;
};

struct Caches {
  std::vector<KvCache> kv;         // for each of the layout's groups
  DeviceTable<int> window_blocks;  // by slot, like a sequence's blocks, for layers whose KV expires
  RecurrentCache recurrent;
};

// Layers with the same heads, whose KV expires alike, share one cache. One that reads another model's is a
// group alone.
struct CacheLayout {
  struct Group {
    Heads heads;
    bool expires;
    int layers = 0;
  };
  struct Place {
    int group = -1;  // for a recurrent layer, which `index` counts among those
    int index = 0;
  };

  CacheLayout(const ModelConfig& config, const Backend& backend);

  Caches allocate(Arena& arena, const CacheSizes& sizes) const;

  std::vector<Group> groups;
  std::vector<Place> places;  // by layer
  DeltaShape recurrent;
  int recurrent_layers = 0;
};

}  // namespace forerun
