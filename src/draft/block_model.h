#pragma once

#include <array>
#include <memory>
#include <vector>

#include "draft/block_config.h"
#include "draft/draft_model.h"
#include "draft/draft_vocabulary.h"

namespace forerun {

// A block drafter's weights. The target's streams become keys and values of every layer, and one pass over a
// block of the root and masks gives logits for every depth. Small heads then correct them for the token
// before.
class BlockModel final : public DraftModel {
 public:
  struct Convolution {
    const float* base = nullptr;  // [side][tap][channel]
    std::unique_ptr<Weight> projection;
  };

  BlockModel(const Model& model, Tensors& target_tensors, BlockConfig wiring, Tensors& stored,
             Precision precision);

  std::string name() const override;
  std::string describe() const override;
  std::size_t bytes() const override { return bytes_; }
  DraftProfile profile() const override;
  int deepest() const override { return lesser(config.drafts(), kNearKeys); }
  std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const override;

  const Model& target;
  const BlockConfig config;
  Arena vectors;
  Layers layers;
  std::unique_ptr<Weight> fusion;
  Norm context_norm;
  std::vector<std::array<Convolution, 2>> convolutions;  // by layer: around attention, and around the MLP
  Norm final_norm;
  DraftVocabulary vocabulary;

  // Each is null if the config has no use for it.
  std::unique_ptr<Weight> predecessors;  // a table
  std::unique_ptr<Weight> mixer;         // see MarkovMixOp
  std::unique_ptr<Weight> successors;
  std::unique_ptr<Weight> confidence;

 private:
  void load_convolutions(WeightLoader& loader, Tensors& tensors);
  void load_heads(WeightLoader& loader);

  std::size_t bytes_ = 0;
};

}  // namespace forerun
