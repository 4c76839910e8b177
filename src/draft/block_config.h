#pragma once

#include <string>
#include <vector>

#include "checkpoint/tensors.h"
#include "models/config.h"
#include "ops/speculate/block_draft.h"

namespace forerun {

// How a DFlash, DFlash 2 or DSpark checkpoint is wired, whichever trainer wrote it.
struct BlockConfig {
  ModelConfig shape;            // a window counts the root's own key too
  std::vector<bool> causal;     // by layer: a row does not see the later ones of its block
  bool moving_edge = false;     // see BuildBlockBatchOp
  bool adjacent_pairs = false;  // RoPE pairs neighbouring channels
  std::vector<int> taps;        // the target's streams after these numbers of layers
  Token mask_token = 0;
  int size = 0;
  bool shifted = false;  // row j predicts the token after its position; else the one at it, and row 0 nothing

  Markov markov = Markov::kNone;
  int rank = 0;
  int candidates = 0;  // of the selector
  bool has_confidence = false;
  bool confidence_sees_markov = false;
  int conv_taps = 0;  // 0 for no convolutions
  int conv_group = 0;

  // Not 0 if the layers are latent: their KV is then a ring for each request, of so many tokens and a block.
  int ring_window() const { return shape.latent ? shape.layers[0].window - 1 : 0; }
  int drafts() const { return shifted ? size : size - 1; }
};

// Refuses, by name, block drafters whose layers are of another kind. It needs no weights.
void refuse_foreign_block_drafter(const Json& config, const std::string& source);

bool is_block_drafter(const Json& config, const Tensors& tensors);

// `source` names the config in errors.
BlockConfig read_block_config(const Json& config, const std::string& source, const Tensors& tensors,
                              const ModelConfig& target, const Notify& notify);

}  // namespace forerun
