#pragma once

#include <memory>
#include <span>
#include <utility>

#include "state/draft_tree.h"
#include "text/constraint.h"

namespace forerun {

struct Progress;

// Constrained decoding for one request. The whole batch waits for this work, so it also enforces time limits.
class GrammarState {
 public:
  GrammarState(std::unique_ptr<Constraint> constraint, int max_nodes)
      : constraint_(std::move(constraint)), requested_nodes_(max_nodes), max_nodes_(max_nodes) {}

  // Drops the drafts that the grammar forbids.
  void prune(DraftTree& tree);
  // Writes a token mask for each node. The masks of forbidden nodes are left unchanged.
  void fill_masks(const DraftTree& tree, std::span<std::uint32_t> masks);
  // Advances the grammar by a round's tokens, which may finish or fail the request.
  void follow(Progress& progress);
  // The size of tree that the grammar is fast enough for.
  int max_nodes() const { return max_nodes_; }

 private:
  void run(const auto& action);

  std::unique_ptr<Constraint> constraint_;
  int requested_nodes_;
  int max_nodes_;
  double seconds_ = 0;  // of this round
  double overtime_ = 0;
  bool is_broken_ = false;
};

}  // namespace forerun
