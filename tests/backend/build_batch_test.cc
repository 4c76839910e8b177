#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "base/random.h"
#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

TEST(Noise, IsFiniteAndBoundedForExtremeWords) {
  std::vector<std::uint32_t> words{0, ~0U, ~0U - 1, ~0U - 127, ~0U - 128, ~0U - 255};
  for (int bit = 0; bit < 32; ++bit) words.insert(words.end(), {1U << bit, (1U << bit) - 1, (1U << bit) + 1});
  for (const std::uint32_t word : words) {
    EXPECT_GT(gumbel(word), -2.9F) << word;
    EXPECT_LT(gumbel(word), 22.9F) << word;
    EXPECT_LE(gumbel(word), gumbel_bound(word)) << word;
  }
  EXPECT_LT(gumbel(0) - gumbel(~0U), kMaxGap);
}

TEST(Halves, ConvertExactly) {
  EXPECT_EQ(half_to_float(0x3c00), 1.0F);
  EXPECT_EQ(half_to_float(0xfbff), -65504.0F);
  EXPECT_EQ(half_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(half_to_float(0x7c00), INFINITY);
  EXPECT_EQ(to_float(to_bf16(1 + 0x1p-8F)), 1.0F);  // ties go to even
  EXPECT_EQ(to_float(to_bf16(1 + 0x3p-8F)), 1 + 0x1p-6F);
  EXPECT_TRUE(std::isnan(to_float(to_bf16(float_from_bits(0x7fffffff)))));
}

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

using Rules = OnEachBackend;

TEST_P(Rules, LayOutAPromptChunkATreeAndPadding) {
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
  near.insert(near.end(), {first, first + 1, first + 2, first + 4, first + 5});  // node 3 skips its uncle
  EXPECT_EQ(download(backend(), batch.near_cells[5]), near);
}

TEST_P(Rules, CommitStopsAtAnAcceptedEosOnly) {
  Part part = decoding({10, 11});
  const Token eos = 99;
  part.tree.add_child(0, eos, 0);  // drafted, and not picked
  part.tree.add_child(part.tree.add_child(part.tree.add_child(0, 20, 0), eos, 0), 21, 0);
  for (const bool ignore_eos : {false, true}) {
    part.sampling.ignore_eos = ignore_eos;
    Stage stage(backend(), 1, 64);
    stage.sequences.eos_tokens = stage.arena.copy_of(std::vector<Token>{98, eos});
    const Batch batch = stage.lay_out({part});
    const DeviceSpan<Outcome> outcomes = stage.arena.span<Outcome>(1);
    const DeviceSpan<SampledToken> samples =
        stage.arena.copy_of(std::vector<SampledToken>{{20, -1}, {0, -2}, {eos, -3}, {21, -4}, {30, -5}});
    backend().enqueue(AcceptTokensOp{stage.sequences, batch.runs, stage.trees, samples, outcomes});

    const Outcome outcome = download(backend(), outcomes)[0];
    const Sequence sequence = download(backend(), stage.sequences.slots)[0];
    const auto expected =
        ignore_eos ? std::vector<Token>{10, 11, 20, eos, 21, 30} : std::vector<Token>{10, 11, 20, eos};
    EXPECT_EQ(download(backend(), stage.sequences.tokens[0].first(sequence.length)), expected);
    EXPECT_EQ(sequence.cached, sequence.length - 1);
    EXPECT_EQ(outcome.finish, ignore_eos ? Finish::kNone : Finish::kStop);
    EXPECT_EQ(outcome.count, sequence.length - 2);
    EXPECT_EQ(outcome.samples[1].logprob, -3);
    EXPECT_EQ(outcome.drafts.verified, 4);
  }
}

// For each row.
struct CatchUp {
  std::vector<int> tokens;
  std::vector<int> positions;
  std::vector<int> sources;
  std::vector<int> slots;
};

CatchUp catch_up(Stage& stage, const Batch& verified, DeviceSpan<Outcome> outcomes, int rows) {
  Arena& arena = stage.arena;
  Backend& backend = stage.backend;
  const int runs = verified.runs.size;
  const Batch batch{arena.span<SequenceRows>(runs),
                    arena.span<Row>(rows),
                    arena.table<int>(rows, kNearKeys),
                    {},
                    verified.blocks};
  const auto totals = arena.span<BatchTotals>(1);
  const MapAcceptedRowsOp trace{verified.runs, outcomes, batch, arena.span<int>(rows), arena.span<int>(rows)};
  ++stage.sequences.tokens.data;
  backend.enqueue(CountAcceptedRowsOp{verified.runs, outcomes, batch.runs});
  backend.enqueue(PlaceRowsOp{batch.runs, totals});
  backend.enqueue(BuildBatchOp{stage.sequences, stage.trees, totals, batch});
  backend.enqueue(trace);
  CatchUp next{.sources = download(backend, trace.sources), .slots = download(backend, trace.slots)};
  for (const Row& row : download(backend, batch.rows)) {
    next.tokens.push_back(row.token);
    next.positions.push_back(row.position);
  }
  return next;
}

TEST_P(Rules, TheWalkTakesALaterBranchAndTheDrafterCatchesUpAlongIt) {
  Part part = decoding({9, 100});
  for (const auto& [parent, token] :
       {std::pair{0, 11}, {0, 12}, {0, 13}, {1, 21}, {1, 22}, {3, 23}, {4, 31}, {6, 32}})
    part.tree.add_child(parent, token, 1, {0, 9});
  part.tree.add_child(8, 41, 1);
  part.tree.size -= part.tree.trimmed = 1;
  Stage stage(backend(), 1, 64);
  Arena& arena = stage.arena;
  const Batch verified = stage.lay_out({part});
  const auto samples =
      arena.copy_of(std::vector<SampledToken>{{13}, {21}, {5}, {23}, {31}, {6}, {77}, {7}, {8}});
  const auto outcomes = arena.span<Outcome>(1);
  backend().enqueue(AcceptTokensOp{stage.sequences, verified.runs, stage.trees, samples, outcomes});
  EXPECT_EQ(download(backend(), stage.sequences.tokens[0].first(5)), (std::vector{9, 100, 13, 23, 77}));
  const DraftCounts counts = download(backend(), outcomes)[0].drafts;
  EXPECT_EQ(
      (std::vector<int>{counts.verified, counts.verified_depth, counts.proposed, counts.proposed_depth}),
      (std::vector{8, 3, 9, 4}));
  EXPECT_EQ(counts.first, FirstDraft::kRight);

  const CatchUp next = catch_up(stage, verified, outcomes, 3);
  EXPECT_EQ(next.tokens, (std::vector{13, 23, 77}));
  EXPECT_EQ(next.positions, (std::vector{1, 2, 3}));
  EXPECT_EQ(next.sources, (std::vector{0, 3, 6}));
}

// A partly accepted chain, a prompt chunk, a wholly accepted chain and a rejected one.
TEST_P(Rules, ADrafterCatchesUpOnTheCommittedRowsWithShiftedTokens) {
  const auto chain = [](int cached, Token root, int drafts) {
    Part part = decoding(std::vector(cached + 1, root));
    for (int node = 0; node < drafts; ++node) part.tree.add_child(node, root + node + 1, 1);
    return part;
  };
  Stage stage(backend(), 4, 64);
  const Batch verified = stage.lay_out(
      {chain(7, 10, 3), prefilling({20, 21, 22, 23, 24, 25}, 0, 5), chain(15, 30, 2), chain(30, 40, 3)});
  Arena& arena = stage.arena;
  const auto samples =
      arena.copy_of(std::vector<SampledToken>{{11}, {19}, {}, {}, {31}, {32}, {39}, {49}, {}, {}, {}});
  const auto outcomes = arena.span<Outcome>(4);
  backend().enqueue(AcceptTokensOp{stage.sequences, verified.runs, stage.trees, samples, outcomes});

  const CatchUp next = catch_up(stage, verified, outcomes, 11);
  EXPECT_EQ(next.tokens, (std::vector{11, 19, 21, 22, 23, 24, 25, 31, 32, 39, 49}));
  EXPECT_EQ(next.positions, (std::vector{7, 8, 0, 1, 2, 3, 4, 15, 16, 17, 30}));
  EXPECT_EQ(next.sources, (std::vector{0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 12}));
  EXPECT_EQ(next.slots, (std::vector{-1, 0, -1, -1, -1, -1, 1, -1, -1, 2, 3}));
}

FORERUN_TEST_ON(Rules, (std::vector<std::string>{"reference", "cuda"}));

}  // namespace
}  // namespace forerun
