#pragma once

#include <optional>
#include <vector>

#include "models/deepseek_v4.h"
#include "models/llama.h"

namespace forerun {

// How a DFlash, DFlash 2 or DSpark checkpoint is wired, whichever trainer wrote it.
struct BlockConfig {
  LlamaConfig shape;  // a sliding window counts the root's own key too
  // DeepSeek-V4's DSpark has layers of this kind, in place of shape.layers.
  std::optional<DeepSeekV4Layer::Config> v4_layer;
  std::vector<bool> causal;       // by layer: a row does not see the later rows of its block
  bool moving_edge = false;       // see BuildBlockBatchOp
  bool interleaved_rope = false;  // GQA's RoPE is interleaved
  std::vector<int> aux_layers;    // it reads the target's hidden states after these numbers of layers
  Token mask_token = 0;
  int size = 0;          // of a block, in rows
  bool shifted = false;  // each row predicts the next token; otherwise a mask row predicts its own
  Markov markov = Markov::kNone;
  int rank = 0;        // the Markov head's low rank
  int candidates = 0;  // the tokens that DFlash 2's selector chooses from
  bool has_confidence = false;
  bool confidence_sees_markov = false;
  int conv_taps = 0;   // the kernel size of DFlash 2's convolutions; 0 for none
  int conv_group = 0;  // the channels that share one dynamic kernel

  int drafts() const { return shifted ? size : size - 1; }
};

// Refuses, by their names, block drafters whose layers are of another family. It needs no weights.
void refuse_foreign_block_drafter(const Json& config, const std::string& source);

// Whether a DeepSeek-V4 checkpoint's tensors under kMtpPrefix are a DSpark drafter, and not an MTP layer.
bool has_own_dspark(const Tensors& tensors);
// `config` is that checkpoint's.
BlockConfig read_own_dspark_config(const Json& config, const std::string& source, const Tensors& tensors,
                                   const DecoderConfig& target);

bool is_block_drafter(const Json& config, const Tensors& tensors);

// `source` names the config in errors.
BlockConfig read_block_config(const Json& config, const std::string& source, const Tensors& tensors,
                              const DecoderConfig& target, const Notify& notify);

}  // namespace forerun
