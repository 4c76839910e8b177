#pragma once

#include <array>

#include "draft/block_model.h"

namespace forerun {

// Runs a block drafter's Markov and confidence heads for the nodes of one level.
class BlockHeads {
 public:
  BlockHeads(const BlockModel& model, Arena& arena, int max_rows);

  // Gives `job` its biases and confidences. Its logit_rows say which of `outputs` each node takes, and
  // `parents` which row of the level before.
  void run(Matrix outputs, int depth, DeviceSpan<int> parents, DraftTopKOp& job) const;

 private:
  Matrix recur(Matrix outputs, int depth, DeviceSpan<int> parents, const DraftTopKOp& job) const;

  const BlockModel& model_;
  Backend& backend_;
  Matrix embedded_;
  Matrix joined_;                 // the block's output beside the embedding
  Matrix recurrent_;              // the state, the embedding and the output
  std::array<Matrix, 3> states_;  // the levels take turns with two, and the third keeps its zeros
  Matrix projected_;
  Matrix biases_;
  Matrix confidences_;
};

}  // namespace forerun
