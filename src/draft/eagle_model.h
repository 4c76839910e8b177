#pragma once

#include <memory>
#include <vector>

#include "draft/draft_model.h"
#include "draft/draft_vocabulary.h"
#include "draft/eagle_config.h"

namespace forerun {

struct EagleActivations {
  Workspace workspace;
  Matrix taps;  // the target's hidden states, normed and side by side
  Matrix embedded;
  Matrix joined;  // a token's embedding beside a hidden state
  Matrix logits;
};

// The weights of an EAGLE or MTP drafter. Its row i takes token i + 1 and a hidden state for token i, and
// predicts token i + 2. The state comes from the target or, inside a tree, from the parent's row.
class EagleModel final : public DraftModel {
 public:
  EagleModel(const Model& target, Tensors& target_tensors, EagleConfig config, Tensors& tensors,
             const DraftOptions& options);
  ~EagleModel() override;

  std::string name() const override;
  std::string describe() const override;
  std::size_t bytes() const override { return stack_.bytes(); }
  DraftProfile profile() const override;
  std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const override;

  const Model& target() const { return target_; }
  const EagleConfig& config() const { return config_; }
  const LayerStack& stack() const { return stack_; }
  DeviceSpan<Token> tokens() const { return vocabulary_.tokens; }
  Matrix mask_features() const {
    return mask_features_;
  }  // P-EAGLE's one row that stands for the target's states

  EagleActivations make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length) const;

  // These two fill `residual` with hidden states, its row i from row sources[i] of their first argument.
  void read_target(Matrix features, DeviceSpan<int> sources, Matrix residual,
                   const EagleActivations& memory) const;
  void read_parents(Matrix outputs, DeviceSpan<int> sources, Matrix residual) const;
  // Turns the states in `residual` into outputs. With `only_store`, it stops once the rows have their KV.
  void forward(const Batch& batch, const Caches& caches, Matrix residual, const EagleActivations& memory,
               bool only_store = false) const;
  Matrix predict(Matrix outputs, const EagleActivations& memory) const;  // returns the logits

 private:
  struct InputLayer;

  void declare_input(const Builder& b);
  void declare_layers(const Builder& b);
  void load_tap_vectors(WeightLoader& loader);

  const Model& target_;
  EagleConfig config_;
  LayerStack stack_;
  std::vector<Norm> tap_norms_;  // one for each tap, or one for all; without a scale, it only copies
  std::unique_ptr<Linear> fc_;
  // EAGLE-1 has none of these three.
  std::unique_ptr<RmsNorm> token_norm_;
  std::unique_ptr<RmsNorm> state_norm_;
  std::unique_ptr<RmsNorm> final_norm_;
  std::unique_ptr<InputLayer> input_layer_;  // null in an MTP drafter, whose one layer is its family's
  DecoderLayers layers_;
  DraftVocabulary vocabulary_;
  Matrix mask_features_;
  Scratch<Matrix> normed_;
};

}  // namespace forerun
