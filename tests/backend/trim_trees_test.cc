#include <numeric>
#include <random>

#include "backend/conformance.h"
#include "support/buffers.h"

namespace forerun {
namespace {

// The sizes of `count` trees after trimming to `rows` drafts. The first is static, and many scores tie.
std::vector<int> trimmed_sizes(Backend& backend, int count, int rows, float least_score = 0) {
  std::mt19937 random(1);
  Arena arena(backend);
  std::vector<DraftTree> trees(count);
  for (DraftTree& tree : trees) {
    tree.reset(0, kMaxNodes, kMaxNodes);
    for (int node = 0, size = 1 + static_cast<int>(random() % 63); node < size; ++node)
      tree.add_child(node, 0, tree.score[node] * (1 - static_cast<float>(random() % 4) / 8));
  }
  std::vector<SequencePlan> seqs(trees.size());
  seqs[0].is_static = true;
  const TrimTreesOp op{
      arena.copy_of(seqs), arena.copy_of(trees),
      arena.copy_of(std::vector{DraftControl{.draft_rows = rows, .least_score = least_score}})};
  backend.enqueue(op);
  std::vector<int> sizes;
  for (const DraftTree& tree : download(backend, op.trees)) {
    EXPECT_EQ(tree.size + tree.trimmed, trees[sizes.size()].size);
    sizes.push_back(tree.size);
  }
  EXPECT_EQ(sizes[0], trees[0].size);
  return sizes;
}

}  // namespace

FORERUN_CONFORMANCE_TEST(TrimTreesOp, AgreesWithSortingAndFillsTheRowBudget) {
  for (const int rows : {0, 1, 17, 200, 700}) {
    const std::vector<int> sizes = trimmed_sizes(backend(), 40, rows);
    EXPECT_EQ(sizes, trimmed_sizes(*reference_, 40, rows));
    EXPECT_EQ(std::reduce(sizes.begin() + 1, sizes.end()) - 39, rows);
  }
}

TEST_P(TrimTreesOpTest, AgreesWithSortingForFewTreesManyTreesAndSpareRows) {
  for (const auto& [count, rows] : {std::pair{1, 0}, {2, 1}, {3, 500}, {1031, 3001}})
    EXPECT_EQ(trimmed_sizes(backend(), count, rows), trimmed_sizes(*reference_, count, rows)) << count;
}

TEST_P(TrimTreesOpTest, LeavesRowsUnusedRatherThanTakeUnlikelyNodes) {
  const std::vector<int> sizes = trimmed_sizes(backend(), 40, 700, 0.5F);
  EXPECT_EQ(sizes, trimmed_sizes(*reference_, 40, 700, 0.5F));
  EXPECT_LT(std::reduce(sizes.begin() + 1, sizes.end()) - 39, 300);
  EXPECT_EQ(trimmed_sizes(backend(), 40, 17, 0.5F), trimmed_sizes(backend(), 40, 17));
}

}  // namespace forerun
