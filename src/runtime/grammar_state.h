#pragma once

#include <memory>
#include <span>
#include <utility>

#include "state/draft_tree.h"
#include "text/constraint.h"

namespace forerun {

struct Progress;

// Takes one job's trees and tokens through its grammar. All jobs wait for that, so it also watches the time.
class GrammarState {
 public:
  explicit GrammarState(std::unique_ptr<Constraint> constraint) : constraint_(std::move(constraint)) {}

  // Drops the drafts that the grammar forbids.
  void prune(DraftTree& tree);
  // A mask for each node. Those of forbidden nodes stay as they are.
  void fill_masks(const DraftTree& tree, std::span<std::uint32_t> masks);
  // Takes a round's tokens, and may end or fail the job. Returns whether its trees should shrink.
  bool follow(Progress& progress);

 private:
  template <class Action>
  void run(const Action& action);

  std::unique_ptr<Constraint> constraint_;
  double seconds_ = 0;  // of this round
  double overtime_ = 0;
  bool is_broken_ = false;
};

}  // namespace forerun
