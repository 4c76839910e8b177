#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/tensors.h"
#include "models/layer.h"

namespace forerun {

class Model;
class WeightLoader;

// The memory of a forward pass.
struct Activations {
  LayerMemory layers;
  Matrix stream;  // the residual stream
  Matrix logits;
  Matrix own_logits;  // these two if the head is split
  Matrix gathered_logits;
};

// The residual streams that a drafter wants. Tap i is the stream after layers[i] layers, in part i of
// `features`.
struct AuxHiddenStates {
  std::vector<int> layers;
  Matrix features;
};

// How a model differs from its files.
struct ModelForm {
  Precision precision = Precision::kBf16;
  int vocabulary = 0;               // 0 for its own
  const Model* original = nullptr;  // of a rounded copy, which drafts for it and shares its embeddings
  Ranks* ranks = nullptr;           // that share it
  std::optional<Precision> tables;  // of the embedding and the head, if not `precision`
  bool int8_kv = false;
  bool frees_windows = false;  // only a target can, since the scheduler hands out those blocks
};

// A decoder, loaded into one back end.
class Model {
 public:
  Model(Backend& backend, ModelConfig config, Tensors& tensors, const Notify& notify,
        const ModelForm& form = {});

  Backend& backend() const { return *layers_.backend; }
  const ModelConfig& config() const { return config_; }  // of the whole
  Ranks* ranks() const { return layers_.ranks; }
  RankLayout rank_layout() const { return ranks() != nullptr ? ranks()->layout() : RankLayout{}; }
  std::size_t free_memory() const { return layers_.free_memory(); }  // all ranks must ask
  std::size_t total_memory() const {                                 // likewise
    return ranks() != nullptr ? ranks()->total_memory() : backend().total_memory();
  }
  bool is_quantised() const { return is_quantised_; }

  std::size_t bytes() const { return bytes_; }
  std::size_t step_bytes() const { return layers_.pass_bytes() + head_->bytes; }
  std::size_t expert_bytes() const;  // of one in each layer
  bool has_w4a8_experts() const;

  // What drafters may borrow.
  const std::shared_ptr<Weight>& embedding() const { return embedding_; }
  const std::shared_ptr<Weight>& head() const { return head_; }
  bool splits_head() const { return rank_layout().tp > 1; }
  Norm final_norm() const { return final_norm_; }
  const Layers& layers() const { return layers_; }

  // Recurrent layers get an entry for each row of logits, and `more_entries`.
  Activations make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length,
                               int more_entries = 0) const;
  Caches make_caches(Arena& arena, const CacheSizes& sizes) const {
    return layers_.layout.allocate(arena, sizes);
  }
  void commit(const Caches& caches, const Batch& batch, const Activations& memory,
              DeviceSpan<Outcome> outcomes) const {
    layers_.commit(caches, batch, memory.layers, outcomes);
  }

  // Stores the rows' keys and values, and fills a row of memory.logits for each of batch.logit_rows.
  void forward(const Batch& batch, const Caches& caches, const Activations& memory,
               const AuxHiddenStates& taps) const;
  // In place of that, for the sake of other replicas. A drafter's pass has begun already.
  void serve_idly(const Activations& memory) const;

 private:
  void load_embedding_and_head(WeightLoader& loader, const Tensors& tensors, int vocabulary,
                               std::optional<Precision> precision, const Notify& notify);

  void predict(Matrix normed, const Activations& memory) const;

  ModelConfig config_;
  Pass::Kind kind_;
  bool is_quantised_ = false;
  Arena vectors_;
  Layers layers_;
  std::shared_ptr<Weight> embedding_;
  Norm final_norm_;
  std::shared_ptr<Weight> head_;
  std::size_t bytes_ = 0;
};

}  // namespace forerun
