#pragma once

#include "backend/arena.h"
#include "draft/drafter.h"

namespace forerun {

// The base of all neural drafters: expands trees level by level from a model's top-k tokens. If the model has
// KV of its own, that cache uses the target's block numbers, so one block table serves both.
class NeuralDrafter : public Drafter {
 public:
  std::size_t bytes() const final { return arena_.bytes(); }
  void admit(int slot, std::span<const Token> tokens, const Sampling& sampling,
             const TreeShape& shape) override;
  DraftWork propose(const Proposal& proposal) final;

 protected:
  // The frontier of all trees: the nodes whose children are wanted.
  struct Level {
    Batch batch;
    DeviceSpan<int> sources;  // each row's parent in the level before; for a root, its slot
    int depth;                // of the children
    int last_depth;
  };

  // `lead` is 1 if the drafter's row for a token is at that token's position, and 0 if it is one before.
  NeuralDrafter(Backend& backend, Arena arena, const RoundSizes& sizes, bool with_lookup, int lead);

  virtual int max_depth(int /*seqs*/, int /*width*/) const { return kNearKeys; }
  // For these two, see ExpandTreeOp.
  virtual bool expansion_is_free() const { return false; }
  virtual int mask_steps(const Level& /*level*/) const { return 0; }
  // Runs the model on the level and enqueues a DraftTopKOp.
  virtual void draft_level(const Proposal& proposal, const Level& level) = 0;

  DraftTopKOp top_k_op(const Sequences& sequences, const Batch& batch, Matrix logits,
                       DeviceSpan<Token> tokens) const;

  Backend& backend_;
  Arena arena_;
  const int level_rows_;  // the most rows of a level

 private:
  bool with_lookup_;
  int lead_;
  Batch batch_;
  DeviceSpan<int> sources_;
  DeviceSpan<int> next_rows_;
  DeviceSpan<TreeShape> shapes_;
  DeviceSpan<Expansion> expansions_;
  DeviceTable<DraftToken> drafts_;
};

}  // namespace forerun
