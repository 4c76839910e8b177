#pragma once

#include <memory>
#include <string>
#include <vector>

#include "draft/draft_model.h"
#include "draft/draft_vocabulary.h"
#include "draft/eagle_config.h"

namespace forerun {

struct EagleActivations {
  LayerMemory layers;
  Matrix taps;  // normed, side by side
  Matrix embedded;
  Matrix joined;  // a token's embedding beside a state
  Matrix logits;
};

// An EAGLE drafter's weights. Its row i takes token i + 1 and a state for token i, and predicts token i + 2.
// The state comes from the target's taps or, inside a tree, from the row of the parent.
class EagleModel final : public DraftModel {
 public:
  EagleModel(const Model& target, Tensors& target_tensors, EagleConfig config, Tensors& tensors,
             Precision precision);

  std::string name() const override;
  std::string describe() const override;
  std::size_t bytes() const override { return bytes_; }
  DraftProfile profile() const override;
  std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const override;

  const Model& target() const { return target_; }
  const EagleConfig& config() const { return config_; }
  const Layers& layers() const { return layers_; }
  DeviceSpan<Token> tokens() const { return vocabulary_.tokens; }

  Matrix mask_features() const { return mask_features_; }  // one row that stands for the taps

  EagleActivations make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length) const;

  // Each fills `stream` with states, its row i from row sources[i] of the first argument.
  void read_target(Matrix features, DeviceSpan<int> sources, Matrix stream,
                   const EagleActivations& memory) const;
  void read_parents(Matrix outputs, DeviceSpan<int> sources, Matrix stream) const;

  // Turns the states in `stream` into outputs, or with `only_store` stops once the rows have their KV.
  void forward(const Batch& batch, const Caches& caches, Matrix stream, const EagleActivations& memory,
               bool only_store = false) const;

  Matrix predict(Matrix outputs, const EagleActivations& memory) const;

 private:
  void load_input(WeightLoader& loader, Tensors& tensors);

  const Model& target_;
  EagleConfig config_;
  Arena vectors_;
  Layers layers_;
  std::vector<Norm> tap_norms_;  // one for each tap, or one for all
  std::unique_ptr<Weight> fc_;
  DraftVocabulary vocabulary_;
  Norm token_norm_;
  Norm state_norm_;
  Norm final_norm_;

  Matrix mask_features_;
  std::size_t bytes_ = 0;
};

}  // namespace forerun
