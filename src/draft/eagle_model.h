#pragma once

#include <memory>
#include <vector>

#include "draft/draft_model.h"
#include "draft/draft_vocabulary.h"
#include "draft/stream_join.h"

namespace forerun {

struct EagleActivations {
  Workspace workspace;
  Matrix aux;  // the target's hidden states, normed and side by side
  Matrix embedded;
  Matrix logits;
};

// The weights of an EAGLE or MTP drafter. Its row i takes token i + 1 and a hidden state for token i, and
// predicts token i + 2. The state comes from the target or, inside a tree, from the parent's row.
class EagleModel final : public DraftModel {
 public:
  EagleModel(const Model& target, Tensors& target_tensors, EagleConfig config, Tensors& tensors,
             const DraftOptions& options);

  std::string name() const override;
  std::string describe() const override;
  std::size_t bytes() const override { return stack_.bytes().device; }
  DraftProfile profile() const override;
  std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const override;

  const Model& target() const { return target_; }
  const EagleConfig& config() const { return config_; }
  const LayerStack& stack() const { return stack_; }
  bool has_streams() const { return stream_join_ != nullptr; }
  int feature_width() const;  // of the target's hidden states, side by side
  DeviceSpan<Token> tokens() const { return vocabulary_.tokens; }
  // P-EAGLE's learnt row, which takes the place of the target's hidden states in masked rows.
  Matrix mask_features() const { return mask_features_; }

  EagleActivations make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length) const;

  // Both fill row i of `residual` with a hidden state, made from row sources[i] of `features` or `outputs`.
  void read_target(Matrix features, DeviceSpan<int> sources, Matrix residual,
                   const EagleActivations& memory) const;
  void read_parents(Matrix outputs, DeviceSpan<int> sources, Matrix residual) const;
  // Turns the states in `residual` into outputs. With `only_store`, it stops once the rows have their KV.
  void forward(const Batch& batch, const Caches& caches, Matrix residual, const EagleActivations& memory,
               bool only_store = false) const;
  // Returns the logits.
  Matrix predict(const Caches& caches, Matrix outputs, const EagleActivations& memory) const;

 private:
  void declare_fc(const Builder& b);
  void declare_layers(const Builder& b);
  void load_norms(WeightLoader& loader);
  void load_aux_vectors(WeightLoader& loader);

  const Model& target_;
  EagleConfig config_;
  LayerStack stack_;
  std::vector<Norm> aux_norms_;  // for each auxiliary state, or one over all; a null scale means no norm
  std::unique_ptr<Linear> fc_;
  Norm token_norm_, state_norm_, final_norm_;  // EAGLE-1 has none of them
  // Only an MTP layer with several streams has these two. The first replaces fc_ and the inputs' norms.
  std::unique_ptr<StreamJoin> stream_join_;
  std::unique_ptr<HyperConnection> output_connection_;
  DecoderLayers layers_;
  DraftVocabulary vocabulary_;
  Matrix mask_features_;
  Scratch<Matrix> normed_;
  Scratch<Matrix> joined_;  // a token's embedding beside a hidden state
};

}  // namespace forerun
