#pragma once

#include <memory>
#include <optional>

#include "backend/arena.h"
#include "layers/caches.h"
#include "layers/gated_delta_net.h"
#include "layers/moe.h"
#include "models/latent_attention.h"
#include "models/shard.h"

// One decoder layer, for targets and drafters.
namespace forerun {

struct LayerWeights {
  Norm attention_norm;
  std::unique_ptr<Weight> qkv;
  std::unique_ptr<Weight> kv;  // a drafter's second copy, for rows that are only stored
  Norm query_norm;
  Norm key_norm;
  Norm value_norm;
  const float* sinks = nullptr;
  std::unique_ptr<Weight> output;
  Norm mlp_norm;
  std::unique_ptr<Weight> gate_up;
  std::unique_ptr<Weight> down;
  std::unique_ptr<LatentAttention> latent;  // in place of qkv, kv, the head norms and output
  std::unique_ptr<DeltaNet> recurrent;      // likewise
  std::unique_ptr<Experts> experts;         // in place of gate_up and down
};

// What the layers of one model share in a pass.
struct LayerMemory {
  // For `entries`, see Ancestry.
  LayerMemory(Arena& arena, const Layers& layers, int max_rows, int max_length, int entries = 0);

  std::vector<Matrix> rotations;  // for each of the config's ropes
  Matrix normed;
  Matrix projected;
  Matrix queries;
  // A matmul reads its input's padding, so each width has its own.
  std::vector<Matrix> attended;  // by group of the cache
  std::vector<Matrix> inner;     // by factor, from 1 on
  Matrix branch;                 // before its gain, if there is one
  AttentionSpace attention;
  Batch windowed;               // the rows and near cells of layers whose KV expires
  std::vector<Matrix> scratch;  // a Wiring's
  LatentMemory latent;
  DeltaMemory recurrent;
  ExpertMemory experts;
  AllReduceScratch sums;
  std::optional<ContextSplit> context;

  const ContextSplit* split_of(const Batch& batch) const {
    return batch.is_split && context ? &*context : nullptr;
  }
};

// Loads and runs the layers of a family that wires their parts in its own way.
class Wiring {
 public:
  virtual ~Wiring() = default;
  virtual std::vector<Matrix> make_scratch(Arena& arena, const Layers& layers, int max_rows) const = 0;
  virtual void run(const Layers& layers, int index, Matrix stream, const Batch& batch, const Caches& caches,
                   const LayerMemory& memory) const = 0;
  virtual std::size_t pass_bytes() const = 0;  // beside those of the LayerWeights
};

// A model's layers, loaded into one back end.
struct Layers {
  Backend* backend;
  Ranks* ranks;  // null if this process has them whole
  std::optional<Shard> shard;
  ModelConfig config;  // of the shard
  CacheLayout layout;
  std::unique_ptr<Wiring> wiring;  // null for the usual one
  std::vector<LayerWeights> weights;
  std::vector<DeviceSpan<float>> frequencies;  // for each of the config's ropes

  Layers(Backend& own, ModelConfig shape, Arena& vectors, Ranks* among = nullptr);

  std::size_t free_memory() const { return ranks != nullptr ? ranks->free_memory() : backend->free_memory(); }

  int size() const { return static_cast<int>(weights.size()); }

  // Once for each batch, before its layers.
  void fill_rotations(const Batch& batch, const LayerMemory& memory) const;
  void map_to_windows(const Batch& batch, const Caches& caches, const LayerMemory& memory) const;

  // Before each pass that calls run().
  void begin_pass(Pass::Kind kind, const Batch& batch) const;
  // In place of such a pass, for the sake of other replicas.
  void serve_idly(const LayerMemory& memory) const;

  // `given` if there is one, else the normed stream.
  Matrix attention_input(int index, Matrix stream, const LayerMemory& memory, Matrix given) const;

  // Adds layer `index` to `stream`. For `input`, see attention_input().
  void run(int index, Matrix stream, const Batch& batch, const Caches& caches, const LayerMemory& memory,
           Matrix input = {}) const;

  // The halves of a layer, from their normed inputs. `seen` says which keys the batch's rows attend to.
  void attend(int index, Matrix input, const Batch& batch, const Batch& seen, const Caches& caches,
              const LayerMemory& memory, Matrix out, Write write) const;
  void feed_forward(int index, Matrix input, const LayerMemory& memory, Matrix out, Write write) const;

  void mix_experts(int index, ExpertInputs inputs, const Batch& batch, const LayerMemory& memory,
                   Matrix sum) const;

  // Stores the rows' keys and values, and computes nothing else.
  void store(int index, Matrix input, const Batch& batch, const Caches& caches,
             const LayerMemory& memory) const;

  // Copies each accepted node's KV to the index of its position, and steps recurrent states through them.
  void commit(const Caches& caches, const Batch& batch, const LayerMemory& memory,
              DeviceSpan<Outcome> outcomes) const;

  std::size_t pass_bytes() const;  // of the weights that run() reads for one row, in all layers

 private:
  // Calls product(out, write) for this rank's part of the inputs, and adds up the ranks' results.
  template <class Product>
  void all_reduce(const LayerMemory& memory, Matrix out, Write write, Product product) const;
  LatentPass latent_pass(int index, const Batch& batch, const Caches& caches,
                         const LayerMemory& memory) const;
  KvLayer kv_of(int index, const Caches& caches) const;
  Rotary rotary_of(int index, const LayerMemory& memory) const;
};

}  // namespace forerun
