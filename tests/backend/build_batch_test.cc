#include <algorithm>
#include <array>
#include <set>

#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

std::set<std::vector<Token>> paths_of(const DraftTree& tree) {
  std::vector<std::vector<Token>> paths(tree.size);
  for (int node = 1; node < tree.size; ++node) {
    EXPECT_LT(tree.parent[node], node);
    paths[node] = paths[tree.parent[node]];
    paths[node].push_back(tree.token[node]);
    EXPECT_EQ(std::ssize(paths[node]), tree.depth[node]);
  }
  return {paths.begin(), paths.end()};
}

TEST(DraftTrees, PuttingTheTrunkFirstKeepsTheDeepestPathAndAllShallowOnes) {
  std::mt19937 random(1);
  int repaired = 0;
  int pruned = 0;
  for (int trial = 0; trial < 500; ++trial) {
    DraftTree tree = decoding({0}).tree;
    grow_randomly(tree, kMaxNodes, 1 << 20, random);
    const auto before = paths_of(tree);
    const int depth = *std::max_element(tree.depth, tree.depth + tree.size);
    repaired += tree.far_keys_in_place() ? 0 : 1;
    tree.put_trunk_first();
    const auto after = paths_of(tree);
    pruned += after.size() < before.size() ? 1 : 0;
    ASSERT_TRUE(tree.far_keys_in_place());
    ASSERT_EQ(tree.depth[depth], depth);
    ASSERT_TRUE(std::ranges::includes(before, after));
    for (const auto& path : before) ASSERT_TRUE(path.size() > kNearKeys || after.contains(path));
  }
  EXPECT_GT(repaired, 50);
  EXPECT_GT(pruned, 10);
}

using BuildBatch = OnEachBackend;

TEST_P(BuildBatch, LaysOutAPromptChunkATreeAndPadding) {
  Stage stage(backend(), 3, 64);
  Part tree = decoding({10, 11, 12});
  tree.tree.add_child(0, 20, 0);
  tree.tree.add_child(0, 21, 0);
  tree.tree.add_child(2, 22, 0);
  const Batch batch = stage.lay_out({prefilling({1, 2, 3, 4}, 1, 2), tree, prefilling({5, 6}, 0, 2)}, 1);
  std::vector<std::array<int, 3>> rows;
  for (const Row& row : download(backend(), batch.rows)) rows.push_back({row.token, row.position, row.run});
  EXPECT_EQ(rows, (decltype(rows){{2, 1, 0},
                                  {3, 2, 0},
                                  {12, 2, 1},
                                  {20, 3, 1},
                                  {21, 3, 1},
                                  {22, 4, 1},
                                  {5, 0, 2},
                                  {6, 1, 2},
                                  {0, 0, -1}}));
  EXPECT_EQ(download(backend(), batch.logit_rows), (std::vector{2, 3, 4, 5, 7, -1}));

  const int first = download(backend(), batch.blocks[1])[0] * kBlockTokens;
  std::vector<int> near(kNearKeys - 5, -1);
  near.insert(near.end(), {first, first + 1, first + 2, first + 4, first + 5});  // node 3 does not see node 1
  EXPECT_EQ(download(backend(), batch.near_cells[5]), near);
}

FORERUN_TEST_ON(BuildBatch, (std::vector<std::string>{"reference", "cuda"}));

}  // namespace
}  // namespace forerun
