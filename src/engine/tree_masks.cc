#include "engine/tree_masks.h"

#include <array>

namespace forerun {
namespace {

template <class Visit>
void visit_legal(Constraint& constraint, const DraftTree& tree, int node, const Visit& visit) {
  visit(node);
  for (int child = node + 1; child < tree.size; ++child) {
    if (tree.parent[child] != node || !constraint.accept(tree.token[child])) continue;
    visit_legal(constraint, tree, child, visit);
    constraint.take_back();
  }
}

}  // namespace

void fill_masks(Constraint& constraint, const DraftTree& tree, std::span<std::uint32_t> masks) {
  const std::size_t words = masks.size() / tree.size;
  visit_legal(constraint, tree, 0, [&](int node) { constraint.allow(masks.subspan(node * words, words)); });
}

void prune(Constraint& constraint, DraftTree& tree) {
  const DraftTree old = tree;
  std::array<bool, kMaxNodes> is_legal{};
  visit_legal(constraint, old, 0, [&](int node) { is_legal[node] = true; });
  std::array<int, kMaxNodes> renamed{};
  tree.size = 1;
  for (int node = 1; node < old.size; ++node) {
    if (is_legal[node])
      renamed[node] =
          tree.add_child(renamed[old.parent[node]], old.token[node], old.score[node], old.clues[node]);
  }
}

}  // namespace forerun
