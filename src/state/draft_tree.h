#pragma once

#include <cstdint>

#include "base/host_device.h"
#include "forerun/token.h"
#include "state/draft_control.h"

namespace forerun {

constexpr int kMaxNodes = 64;  // up to here a GPU verifies a tree for about the price of one row

// Attention reads a row's last kNearKeys keys (its *near* keys) through a list of cells that follows the
// tree. All older (*far*) keys are read through the block table, at index == position.
constexpr int kNearKeys = 16;

// The first child of `node` that carries `wanted`, or -1.
HOST_DEVICE int find_child(const auto* parents, const Token* tokens, int size, int node, Token wanted) {
  for (int child = node + 1; child < size; ++child) {
    if (parents[child] == node && tokens[child] == wanted) return child;
  }
  return -1;
}

// Node 0 is the last emitted token, not yet cached. Parents precede their children. Node i is stored at index
// cached + i and rotated for position cached + depth[i].
struct DraftTree {
  int size;
  int trimmed;             // nodes after the first `size` that were drafted, but trimmed before verification
  bool has_neural_drafts;  // the neural drafter ran at the root
  int max_size;            // KV cells reserved for the tree in this round
  int max_depth;           // deeper nodes would give tokens past the request's limit
  Token token[kMaxNodes];
  float score[kMaxNodes];  // the drafter's estimate that the node is accepted
  std::int8_t parent[kMaxNodes];
  std::int8_t depth[kMaxNodes];
  DraftConfidence confidence[kMaxNodes];

  // Resets the tree to a root alone.
  HOST_DEVICE void reset(Token root, int size_limit, int depth_limit) {
    size = 1;
    trimmed = 0;
    has_neural_drafts = false;
    max_size = size_limit;
    max_depth = depth_limit;
    token[0] = root;
    score[0] = 1;
    parent[0] = -1;
    depth[0] = 0;
  }

  HOST_DEVICE bool can_grow(int node) const { return size < max_size && depth[node] < max_depth; }

  HOST_DEVICE int add_child(int node, Token draft, float chance, DraftConfidence claimed = {}) {
    token[size] = draft;
    confidence[size] = claimed;
    score[size] = chance;
    parent[size] = static_cast<std::int8_t>(node);
    depth[size] = static_cast<std::int8_t>(depth[node] + 1);
    return size++;
  }

  HOST_DEVICE int find_child(int node, Token wanted) const {
    return forerun::find_child(parent, token, size, node, wanted);
  }

  // Whether every ancestor outside a node's near keys is stored at the index of its position.
  HOST_DEVICE bool far_keys_in_place() const {
    int deepest = 0;
    for (int node = kNearKeys + 1; node < size; ++node) deepest = greater<int>(deepest, depth[node]);
    if (deepest <= kNearKeys) return true;
    int trunk = 0;  // nodes 0 to trunk form a chain
    while (trunk + 1 < size && parent[trunk + 1] == trunk) ++trunk;
    for (int node = trunk + 1; node < size; ++node) {
      if (depth[node] <= kNearKeys) continue;
      int ancestor = node;
      for (int step = 0; step < kNearKeys; ++step) ancestor = parent[ancestor];
      if (ancestor > trunk) return false;
    }
    return true;
  }

  // Makes far_keys_in_place() true: stores the deepest path first, and drops nodes over kNearKeys from it.
  HOST_DEVICE void put_trunk_first() {
    const DraftTree old = *this;
    int tip = 0;
    std::int8_t renamed[kMaxNodes] = {};  // the new number of an old node, -1 if it has none
    for (int node = 1; node < old.size; ++node) {
      renamed[node] = -1;
      if (old.depth[node] > old.depth[tip]) tip = node;
    }
    for (int node = tip; node > 0; node = old.parent[node]) renamed[node] = old.depth[node];
    size = 1;
    trimmed = 0;
    for (int node = 1; node < old.size; ++node) {
      if (renamed[node] > 0) add_child(size - 1, old.token[node], old.score[node], old.confidence[node]);
    }
    std::int8_t off_trunk[kMaxNodes] = {};  // by new number
    for (int node = 1; node < old.size; ++node) {
      const int above = renamed[old.parent[node]];
      if (renamed[node] > 0 || above < 0 || off_trunk[above] == kNearKeys) continue;
      off_trunk[size] = static_cast<std::int8_t>(off_trunk[above] + 1);
      renamed[node] =
          static_cast<std::int8_t>(add_child(above, old.token[node], old.score[node], old.confidence[node]));
    }
  }
};

}  // namespace forerun
