#pragma once

#include <cstdint>

#include "state/draft_tree.h"

namespace forerun {

// The shape of a static draft tree: a node's r-th child carries the drafter's r-th best token. Nodes are in
// breadth-first order, so siblings are adjacent.
struct TreeShape {
  int size = 0;  // including the root; 0 for a dynamic tree, which grows at its likeliest nodes
  int depth = 0;
  int width = 0;  // the most nodes of one depth that have children
  std::int8_t first_child[kMaxNodes] = {};
  std::int8_t children[kMaxNodes] = {};
};

// Limits on all draft trees of one round.
struct TreeBounds {
  bool has_drafts = false;
  bool is_trimmed = false;  // the trees are trimmed to DraftControl::draft_rows
  int neural_seqs = 0;      // the neural drafter works on none but the first `neural_seqs` sequences
  int depth = 0;            // levels that the neural drafter runs
  int width = 0;            // the most nodes that it expands per sequence and level
  float expand_chance = 0;  // the least score that pays for expanding a node; 0 if the back end runs ahead
};

}  // namespace forerun
