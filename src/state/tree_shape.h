#pragma once

#include <cstdint>

#include "state/draft_tree.h"

namespace forerun {

// A static tree: node i's r-th child carries the drafter's r-th guess. Nodes go by depth, so siblings lie
// together.
struct TreeShape {
  int size = 0;  // with the root; 0 for no shape, which lets the tree grow where it is likeliest
  int depth = 0;
  int width = 0;  // the most nodes of one depth that have children
  std::int8_t first_child[kMaxNodes] = {};
  std::int8_t children[kMaxNodes] = {};
};

// Over the trees of one round.
struct TreeBounds {
  bool has_drafts = false;
  bool is_trimmed = false;  // to DraftControl::draft_rows
  int neural_seqs = 0;      // those that the neural drafter works on are among so many first ones
  int depth = 0;            // its levels
  int width = 0;            // the most nodes that it runs for a turn at a level
  float expand_chance = 0;  // the least that pays for running a node; 0 on a queued back end
};

}  // namespace forerun
