#pragma once

#include <memory>

#include "draft/block_config.h"
#include "draft/draft_model.h"
#include "draft/draft_vocabulary.h"

namespace forerun {

// A block drafter's weights. The target's hidden states become the keys and values of every layer, and one
// pass over a block of the root and mask tokens gives logits for every depth. Small heads then correct each
// depth's logits, given the previous token.
class BlockModel final : public DraftModel {
 public:
  BlockModel(const Model& model, Tensors& target_tensors, BlockConfig settings, Tensors& stored,
             const DraftOptions& options);

  std::string name() const override;
  std::string describe() const override;
  std::size_t bytes() const override { return stack.bytes().device; }
  DraftProfile profile() const override;
  int deepest() const override { return lesser(config.drafts(), kNearKeys); }
  std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const override;

  // The window of DeepSeek-V4's drafter, whose KV is a ring buffer of that many tokens plus one draft block.
  // It is 0 for other drafters.
  int ring_window() const { return config.v4_layer ? stack.stats().attention[0].window - 1 : 0; }

  const Model& target;
  const BlockConfig config;
  LayerStack stack;
  std::unique_ptr<Linear> fusion;
  RmsNorm context_norm;
  DecoderLayers layers;                                // their store_kv() takes the output of context_norm
  std::unique_ptr<HyperConnection> output_connection;  // null with one stream
  RmsNorm final_norm;
  DraftVocabulary vocabulary;
  // The Markov head's three parts and the confidence head. Each is null if the config has no use for it.
  WeightPtr predecessors;         // an embedding of the previous token
  std::unique_ptr<Linear> mixer;  // see MarkovMixOp
  WeightPtr successors;           // projects that embedding to a bias on the logits
  std::unique_ptr<Linear> confidence;

 private:
  void declare_heads(const Builder& b);
};

}  // namespace forerun
