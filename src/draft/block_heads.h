#pragma once

#include <array>

#include "draft/block_model.h"

namespace forerun {

// Runs a block drafter's Markov and confidence heads for the nodes of one level.
class BlockHeads {
 public:
  BlockHeads(const BlockModel& model, Arena& arena, int max_rows);

  // Fills in the op's biases and confidences. op.logit_rows gives each node's row in `outputs`, and
  // `parents` its parent's row in the previous level.
  void run(Matrix outputs, int depth, DeviceSpan<int> parents, DraftTopKOp& op) const;

 private:
  Matrix recur(Matrix outputs, int depth, DeviceSpan<int> parents, const DraftTopKOp& op) const;

  const BlockModel& model_;
  Backend& backend_;
  Matrix embedded_;
  Matrix joined_;                 // the block's output beside the embedding
  Matrix recurrent_;              // the RNN head's input: its state, the embedding and the block's output
  std::array<Matrix, 3> states_;  // the levels alternate between two, and the third stays zero
  Matrix projected_;
  Matrix biases_;
  Matrix confidences_;
};

}  // namespace forerun
