#pragma once

#include "layers/linear.h"

namespace forerun {

// A layer's part of the recurrent state, which each slot and snapshot has. Verifying a tree leaves the state
// unchanged, and the commit adds the accepted rows to it.
class RecurrentState {
 public:
  // `shape` is this rank's.
  RecurrentState(const Builder& b, const DeltaShape& shape);

  // `raw` and `mixed` hold the layer's inputs, by batch row.
  Recurrence pass(const Forward& f, Matrix raw, Matrix mixed = {}) const;

 private:
  int cache_;
  int layer_;  // among those of its shape
  Scratch<Matrix> pending_;
};

// Reads a depthwise conv1d's weight, [channel][1][tap], as [tokens back][channel] for this rank's channels.
const float* load_conv_filters(WeightLoader& loader, const std::string& name, int stored_channels, int taps,
                               int channels, const RowOrder& stored_channel);

}  // namespace forerun
