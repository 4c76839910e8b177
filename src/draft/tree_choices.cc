#include "draft/tree_choices.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "ops/speculate/draft_top_k.h"

namespace forerun {

TreeShape shape_from_choices(std::vector<std::vector<int>> choices) {
  if (choices.empty()) return {};
  if (std::ssize(choices) >= kMaxNodes)
    fail("the tree has {} choices; the most is {}", choices.size(), kMaxNodes - 1);
  choices.emplace_back();  // the root
  std::ranges::sort(choices, {}, [](const std::vector<int>& path) { return std::pair(path.size(), path); });

  TreeShape shape{.size = static_cast<int>(choices.size()), .depth = static_cast<int>(choices.back().size())};
  std::vector<int> parents_at(shape.depth + 1);
  for (int node = 1; node < shape.size; ++node) {
    const std::vector<int>& path = choices[node];
    if (path.empty()) fail("the tree has an empty choice; leave it out, since the root is always there");
    const auto parent =
        std::ranges::find(choices, std::vector(path.begin(), path.end() - 1)) - choices.begin();
    if (parent == shape.size) fail("the tree has the choice {} without its parent; list every prefix", path);
    if (path.back() != shape.children[parent]) {
      fail(
          "the tree has the choice {} where rank {} belongs; list a node's children once each, from rank 0 "
          "on",
          path, +shape.children[parent]);
    }
    if (shape.children[parent]++ == 0) {
      shape.first_child[parent] = static_cast<std::int8_t>(node);
      shape.width = std::max(shape.width, ++parents_at[path.size()]);
    }
    if (path.back() >= kMaxDraftTopK || shape.width > kMaxDraftTopK || shape.depth > kNearKeys) {
      fail(
          "the tree is too large at {}: it may be {} deep, with {} children to a node and as many parents at "
          "a depth",
          path, kNearKeys, kMaxDraftTopK);
    }
  }
  return shape;
}

}  // namespace forerun
