#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layers/layer_stats.h"
#include "layers/rope.h"
#include "layers/weight_loader.h"

namespace forerun {

class LayerStack;
class Moe;
struct ScratchAllocator;

// How the engine wants a model's layers built, whatever their family.
struct BuildOptions {
  Ranks* ranks = nullptr;
  // Set `layout` without `ranks` to check whether the model can be split that way.
  RankLayout layout = ranks != nullptr ? ranks->layout() : RankLayout{};
  int rank = ranks != nullptr ? ranks->rank() : 0;

  // Decode context parallelism: the ranks over which the layers' KV is sharded. A drafter's own KV is not.
  int kv_shards = 1;
  const ProcessGroup* kv_group = nullptr;

  int first_layer = 0;  // a pipeline stage builds only its own layers
  int end_layer = INT32_MAX;

  bool int8_kv = false;
  int expire_windows_below = 0;          // sliding windows narrower than this free old KV blocks
  std::optional<int> context;            // --max-model-len, by which LongRoPE chooses its frequencies
  std::optional<int> max_window;         // for --draft-window
  const LayerStack* original = nullptr;  // set in a quantised copy, which shares the original's embeddings
};

// Everything that one model's layers have declared through a Builder: weights, caches and scratch buffers.
// Declaring needs no back end and reads no tensor, so configs and layouts are checked before any download.
class LayerStack {
 public:
  explicit LayerStack(const BuildOptions& options) : options_(options) {}
  LayerStack(const LayerStack&) = delete;
  LayerStack& operator=(const LayerStack&) = delete;

  const BuildOptions& options() const { return options_; }
  const LayerStats& stats() const { return stats_; }  // of this rank's shard
  const std::optional<std::string>& layout_error() const { return layout_error_; }
  int max_length() const;  // the positions that all its RoPE tables cover

  // Reads and packs the declared weights. The functions below may be called only afterwards.
  void load(Backend& backend, Tensors& tensors, const WeightOptions& options);

  bool can_refit() const { return !refittable_.empty(); }  // load() has kept weights for refit()
  // Quantises those weights again, with the least error for inputs of these importances.
  void refit(const Importances& importances);

  void enqueue(const Op& op) const;
  // Calls run(), and shows `observe` each matmul that is enqueued meanwhile.
  void observe_matmuls(std::function<void(const MatmulOp&)> observe, const std::function<void()>& run) const;
  // Calls run(), and returns the ops that it enqueues, without running them.
  std::vector<Op> record(const std::function<void()>& run) const;
  bool is_observed() const { return observe_ != nullptr; }

  Backend& backend() const { return *backend_; }
  DeviceSpan<float> rope_frequencies(int index) const { return ropes_[index].frequencies; }
  bool is_quantized() const { return is_quantized_; }
  PackedBytes bytes() const { return bytes_; }
  PackedBytes active_bytes() const;  // of the layers' weights that one row reads
  const std::vector<const Moe*>& moe_layers() const { return moe_layers_; }

  Caches allocate_caches(Arena& arena, const CacheSizes& sizes) const;

 private:
  friend class Builder;
  friend class Workspace;
  friend struct Forward;

  struct RopeTable {
    Rope rope;
    DeviceSpan<float> frequencies;
  };
  struct ScratchMaker {
    std::string key;
    std::function<std::shared_ptr<void>(const ScratchAllocator&)> make;
  };

  BuildOptions options_;
  LayerStats stats_;
  std::optional<std::string> layout_error_;
  std::vector<std::function<void(WeightLoader&)>> loads_;
  std::vector<const WeightPtr*> dense_weights_;
  std::map<std::string, const WeightPtr*> embeddings_;
  std::vector<const Moe*> moe_layers_;
  std::vector<std::unique_ptr<Cache>> caches_;
  std::vector<ScratchMaker> scratch_;
  std::vector<RopeTable> ropes_;

  Backend* backend_ = nullptr;
  std::optional<Arena> vectors_;
  std::vector<PendingWeight> refittable_;
  mutable std::function<void(const MatmulOp&)> observe_;
  mutable std::optional<std::vector<Op>> recorded_;
  bool is_quantized_ = false;
  PackedBytes bytes_;
};

}  // namespace forerun
