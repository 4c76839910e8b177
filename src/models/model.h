#pragma once

#include <optional>
#include <vector>

#include "comm/pipeline.h"
#include "layers/image_input.h"
#include "models/decoder_spec.h"
#include "models/vision/tower.h"

namespace forerun {

class Model;

// Where most families and MiMo keep their MTP layers. DeepSeek-V3's and GLM's are numbered after the model's
// own.
inline constexpr const char* kMtpPrefix = "mtp.";
inline constexpr const char* kMimoMtpPrefix = "model.mtp_layers.";

// The memory of a model's forward pass.
struct Activations {
  Workspace workspace;
  Matrix embedded;  // only with several streams, or for Forward::embedded in a pipeline
  Matrix residual;
  Matrix logit_residual;  // of the logit rows alone, after the last layer
  Matrix logits;
  // Under tensor parallelism: this rank's part of the logits, and all ranks' parts.
  Matrix own_logits;
  Matrix gathered_logits;
  std::optional<ImageInput> images;  // with a vision tower

  void share_logits(const Activations& owner) {
    logit_residual = owner.logit_residual;
    logits = owner.logits;
    own_logits = owner.own_logits;
    gathered_logits = owner.gathered_logits;
  }
};

// The target's hidden states that a drafter reads. Part i of `features` gets the residual stream after
// layers[i] layers. Of several streams it gets the mean, or all if `keeps_streams`.
struct AuxHiddenStates {
  std::vector<int> layers;
  Matrix features;
  bool keeps_streams = false;
};

constexpr double kHostSlowdown = 20;  // a typical GPU's memory bandwidth over its host's

// The weights that a GPU leaves in host memory. In a pipeline, each stage counts from its own first layer.
struct HostLayers {
  int experts = 0;            // the routed experts of the first this many layers
  int whole = 0;              // the other matmuls too, of the first this many
  bool streams = false;       // the GPU can multiply them, for long prompts or from its cache
  bool moves_freely = false;  // every expert has the same bits in both places

  bool empty() const { return experts == 0 && whole == 0; }
};

// How a loaded model differs from its files.
struct ModelOptions {
  Precision precision = Precision::kBf16;
  std::optional<Precision> tables;  // the precision of the embedding and head, if not `precision`
  int vocabulary = 0;               // cuts or pads the vocabulary; 0 keeps it
  Ranks* ranks = nullptr;
  Pipeline* pipeline = nullptr;
  int host_ranks = 1;  // the ranks on this host
  bool int8_kv = false;
  bool frees_windows = false;       // sliding-window KV expires; the scheduler must hand out those blocks
  std::optional<int> context;       // --max-model-len
  std::optional<int> max_window;    // for --draft-window
  const Model* original = nullptr;  // set in a quantised copy that drafts for this model
  // If set, it measures the importance of the inputs after loading, and int4 weights are refitted to that.
  Importances (*measure_importances)(const Model&) = nullptr;
  // If set, it places the weights before they are packed. The model is not loaded yet: it may read only
  // sizes.
  std::function<HostLayers(const Model&, std::span<PendingWeight>)> place;
};

// A decoder of any family, loaded into one back end: the embedding, the layers, the final norm and the head.
class Model {
 public:
  Model(Backend& backend, DecoderSpec spec, Tensors& tensors, const Notify& notify,
        const ModelOptions& options = {});

  const DecoderSpec& spec() const { return spec_; }
  const ModelOptions& options() const { return options_; }
  const ModelInfo& info() const { return info_; }            // of the whole model
  const LayerStack& stack() const { return stack_; }         // this rank's shard
  const VisionTower* tower() const { return tower_.get(); }  // null if the model reads only text
  Backend& backend() const { return stack_.backend(); }
  Ranks* ranks() const { return options_.ranks; }
  const RankLayout& rank_layout() const { return stack_.options().layout; }
  Pipeline* pipeline() const { return options_.pipeline; }  // null with one stage
  int stages() const { return pipeline() != nullptr ? pipeline()->stages() : 1; }
  bool is_last_stage() const { return pipeline() == nullptr || pipeline()->is_last(); }

  // All ranks of the stage must call these together.
  std::size_t free_memory() const {
    return ranks() != nullptr ? ranks()->free_memory() : backend().free_memory() / sharing_stages();
  }
  std::size_t total_memory() const {
    return ranks() != nullptr ? ranks()->total_memory() : backend().total_memory() / sharing_stages();
  }
  // The ranks of all stages must call these together. They are for loading only.
  template <class T>
  T min_over_ranks(T own) const {
    if (pipeline() != nullptr) return std::ranges::min(gather_in_step(pipeline()->world(), own));
    return ranks() != nullptr ? ranks()->min_over_ranks(own) : own;
  }
  bool on_any_rank(bool own) const { return min_over_ranks(own ? 0 : 1) == 0; }
  template <class T>
  T from_last_stage(const T& own) const {
    return pipeline() != nullptr ? gather_in_step(pipeline()->world(), own)[0] : own;
  }

  const HostLayers& host_layers() const { return host_layers_; }
  std::size_t bytes() const { return stack_.bytes().device + (tower_ ? tower_->bytes() : 0); }
  // The bytes that a decode step reads.
  std::size_t step_bytes() const { return stack_.active_bytes().all() + (head_ ? head_->bytes : 0); }
  // A decode step's time, as the bytes that the device would read in it.
  double step_cost() const {
    return static_cast<double>(step_bytes()) +
           (kHostSlowdown - 1) * static_cast<double>(stack_.active_bytes().host);
  }
  bool has_w4a8_experts() const;

  // Drafters may borrow these. Only the last pipeline stage has the first two.
  const WeightPtr& embedding() const { return embedding_; }
  const WeightPtr& head() const { return head_; }
  bool splits_head() const { return rank_layout().tp > 1; }
  const Norm& final_norm() const { return final_norm_.weights(); }

  // Recurrent layers keep the inputs of up to max_logit_rows + more_tree_rows draft rows.
  Activations make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length,
                               int more_tree_rows = 0) const;

  // Stores the rows' KV, and fills a row of memory.logits for each of batch.logit_rows.
  void forward(const Batch& batch, const Caches& caches, const Activations& memory,
               const AuxHiddenStates& aux, const ImageRows& images = {}) const;
  // In a pipeline, forward() is three steps, which let several batches be in flight: the last stage embeds a
  // batch, it moves on to each stage in turn, and that stage runs its layers.
  void embed(const Batch& batch, const Caches& caches, const Activations& memory,
             const ImageRows& images) const;
  struct Passing {  // a batch that moves between two stages; none if it has no rows
    int rows = 0;
    const Activations* memory = nullptr;
    Matrix features;  // as in AuxHiddenStates
  };
  void pass_on(const Passing& leaving, const Passing& arriving) const;
  void run_layers(const Batch& batch, const Caches& caches, const Activations& memory,
                  const AuxHiddenStates& aux, const ImageRows& images) const;
  // After verification: leaves the caches as if only the accepted tokens had run.
  void commit(const Caches& caches, const Batch& batch, const Activations& memory,
              DeviceSpan<Outcome> outcomes) const {
    Forward{stack_, memory.workspace, caches, batch}.commit(outcomes);
  }
  // In place of forward(): joins the MoE collectives with an empty batch, so that other replicas do not
  // block.
  void forward_idle(const Activations& memory) const;

 private:
  int sharing_stages() const { return pipeline() != nullptr ? pipeline()->sharers() : 1; }
  void ignore_other_stages(Tensors& tensors) const;
  void embed_rows(const Forward& f, const Activations& memory, Matrix residual) const;
  void load_embedding_and_head(WeightLoader& loader, const Notify& notify);
  void norm_logit_rows(const Forward& f, Matrix residual, RowMap rows, const Activations& memory,
                       Matrix normed) const;
  void compute_logits(Matrix normed, const Activations& memory) const;
  bool is_drafter() const { return options_.original != nullptr; }

  DecoderSpec spec_;
  ModelOptions options_;
  ModelInfo info_;
  LayerStack stack_;
  DecoderLayers layers_;
  std::unique_ptr<HyperConnection> output_connection_;  // null with one stream
  const bool lacks_final_norm_;
  RmsNorm final_norm_;
  WeightPtr embedding_;
  WeightPtr head_;
  std::unique_ptr<const VisionTower> tower_;
  HostLayers host_layers_;
};

}  // namespace forerun
