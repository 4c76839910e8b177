#pragma once

#include <memory>
#include <string>
#include <vector>

#include "draft/eagle_config.h"
#include "model/model.h"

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
class EagleModel {
 public:
  // The target must outlive it. Its tensors are read only if the drafter takes some rows of its head.
  EagleModel(const Model& target, Tensors& target_tensors, EagleConfig config, Tensors& tensors);

  const Model& target() const { return target_; }
  const EagleConfig& config() const { return config_; }
  const Layers& layers() const { return layers_; }
  DeviceSpan<Token> tokens() const { return tokens_; }  // the target's id for each column of the logits

  Matrix mask_features() const { return mask_features_; }  // one row that stands for the taps
  std::size_t bytes() const { return bytes_; }

  EagleActivations make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length) const;

  // Each fills `stream` with states, its row i from row sources[i] of the first argument.
  void read_target(Matrix features, DeviceSpan<int> sources, Matrix stream,
                   const EagleActivations& memory) const;
  void read_parents(Matrix outputs, DeviceSpan<int> sources, Matrix stream) const;

  // Turns the states in `stream` into outputs.
  void forward(const Batch& batch, KvCache cache, Matrix stream, const EagleActivations& memory) const;

  // With `sources`, row i of the result is for outputs[sources[i]].
  Matrix predict(Matrix outputs, int rows, DeviceSpan<int> sources, const EagleActivations& memory) const;

 private:
  void load_input(WeightLoader& loader, Tensors& tensors);
  void load_embedding(WeightLoader& loader, const Tensors& tensors);
  void load_head(WeightLoader& loader, Tensors& tensors, Tensors& target_tensors);
  void require_targets_width(const char* borrowed) const;

  const Model& target_;
  EagleConfig config_;
  Arena vectors_;
  Layers layers_;
  std::vector<Norm> tap_norms_;  // one for each tap, or one for all
  std::unique_ptr<Weight> fc_;
  std::shared_ptr<Weight> embedding_;
  Norm state_norm_;
  Norm final_norm_;
  std::shared_ptr<Weight> head_;
  DeviceSpan<Token> tokens_;
  Matrix mask_features_;
  std::size_t bytes_ = 0;
};

}  // namespace forerun
