#pragma once

#include <cstdint>

#include "step/draft_tree.h"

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
  int dynamic_nodes = 1;
  int static_depth = 0;
  int static_width = 0;

  bool has_drafts() const { return dynamic_nodes > 1 || static_depth > 0; }
};

}  // namespace forerun
