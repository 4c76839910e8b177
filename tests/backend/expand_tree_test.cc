#include <map>
#include <numeric>

#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

std::vector<Guess> guess(Backend& backend, const Floats& logits, float temperature,
                         std::optional<int> candidates) {
  Stage stage(backend, 1, 8);
  Part part = decoding({1, 2});
  part.sampling = {.seed = 5, .temperature = temperature};
  std::vector<Token> tokens(logits.size());
  for (int i = 0; i < std::ssize(tokens); ++i) tokens[i] = 3 * i;
  const Batch batch = stage.lay_out({part});
  const DeviceTable<Guess> guesses = stage.arena.table<Guess>(1, kMaxGuesses);
  const auto matrix = [&](const Rows& rows) { return upload_rows(backend, stage.arena, DType::kF32, rows); };
  DraftTopKOp op{stage.sequences, batch, matrix({logits}), stage.arena.copy_of(tokens), guesses};
  if (candidates) {
    op.logits = matrix({Floats(logits.size()), logits});
    op.logit_rows = stage.arena.copy_of(std::vector{1});
    op.biases = matrix({random_floats(1, op.logits.cols)});
    op.candidates = *candidates;
    op.confidences = matrix({{0.5F}});
  }
  backend.enqueue(op);
  return download(backend, guesses[0]);
}

using Growing = OnEachBackend;

TEST_P(Growing, GuessesAgreeWithSorting) {
  for (const auto& [size, spread] : {std::pair{4, 1.0F}, {200, 3.0F}, {5003, 60.0F}, {130'003, 900.0F}}) {
    for (const auto& [temperature, candidates] :
         {std::pair{0.0F, std::optional<int>()}, {0.7F, {}}, {0.7F, 0}, {0.0F, 6}}) {
      const Floats logits = random_floats(size, size, spread);
      const std::vector<Guess> actual = guess(backend(), logits, temperature, candidates);
      const std::vector<Guess> expected = guess(*reference_, logits, temperature, candidates);
      ASSERT_GT(expected[3].chance, 0);
      for (int i = 0; i < kMaxGuesses; ++i) {
        EXPECT_EQ(actual[i].token, expected[i].token) << size << ' ' << i;
        EXPECT_NEAR(actual[i].chance, expected[i].chance, 1e-5);
      }
    }
  }
}

// Width 2, depth 3 and 6 drafts. D is displaced, and I, on the weaker branch, passes G.
TEST_P(Growing, KeepsTheLikeliestNodesOfAllLevels) {
  const std::map<Token, std::vector<Guess>> after{{0, {{'A', .6F}, {'B', .3F}}},
                                                  {'A', {{'C', .7F}, {'D', .2F}}},
                                                  {'B', {{'E', .8F}, {'F', .1F}}},
                                                  {'C', {{'G', .5F}, {'H', .4F}}},
                                                  {'E', {{'I', .9F}, {'J', .05F}}}};
  Stage stage(backend(), 1, 64);
  Part part = decoding({9, 0});
  part.tree.plant(0, 7, 63);
  stage.lay_out({part});

  Arena& arena = stage.arena;
  ExpandTreeOp op{.seqs = stage.seqs,
                  .trees = stage.trees,
                  .shapes = arena.span<TreeShape>(1),
                  .expansions = arena.span<Expansion>(1),
                  .control = stage.control,
                  .guesses = arena.table<Guess>(2, 2),
                  .batch = {arena.span<forerun::SequenceRows>(1),
                            arena.span<Row>(2),
                            arena.table<int>(2, kNearKeys),
                            {},
                            stage.sequences.blocks},
                  .sources = arena.span<int>(2),
                  .next_rows = arena.span<int>(1)};
  backend().enqueue(
      StartExpansionOp{stage.sequences, op.seqs, op.trees, op.expansions, 0, 0, op.batch, op.sources});
  std::string ran;
  for (op.depth = 1; op.depth <= 3; ++op.depth) {
    const std::vector<Row> rows = download(backend(), op.batch.rows.first(op.depth == 1 ? 1 : 2));
    for (int row = 0; row < std::ssize(rows); ++row) {
      upload(backend(), op.guesses[row], after.at(rows[row].token));
      if (op.depth > 1) ran += static_cast<char>(rows[row].token);
    }
    op.width = op.depth < 3 ? 2 : 0;
    backend().enqueue(op);
    EXPECT_EQ(download(backend(), op.next_rows)[0], op.width);
  }
  const DraftTree tree = download(backend(), stage.trees)[0];
  EXPECT_EQ(ran, "ABCE");
  EXPECT_EQ(std::string(tree.token + 1, tree.token + tree.size), "ACBEIG");
  EXPECT_EQ(std::vector<int>(tree.parent, tree.parent + tree.size), (std::vector{-1, 0, 1, 0, 3, 4, 2}));
  EXPECT_NEAR(std::reduce(tree.score, tree.score + tree.size), 2.986, 1e-6);
}

// Lookup found the chain A, B, C. The neural drafter is surer of A, and that lifts B and C above its own D.
TEST_P(Growing, AGuessThatLookupFoundLiftsItsBranch) {
  Stage stage(backend(), 1, 64);
  Part part = decoding({9, 0});
  part.tree.plant(0, 4, 63);
  for (int node = 0; node < 3; ++node)
    part.tree.add_child(node, 'A' + node, 0.2F / static_cast<float>(1 << node),
                        {DraftConfidence::of(node == 0 ? 0.2F : 0.5F), 0});
  const Batch batch = stage.lay_out({part});
  const ExpandTreeOp op{.seqs = stage.seqs,
                        .trees = stage.trees,
                        .expansions = stage.arena.span<Expansion>(1),
                        .control = stage.control,
                        .guesses = stage.arena.table<Guess>(1, 2),
                        .depth = 1,
                        .batch = batch,
                        .sources = stage.arena.span<int>(1),
                        .next_rows = stage.arena.span<int>(1)};
  backend().enqueue(
      StartExpansionOp{stage.sequences, op.seqs, op.trees, op.expansions, 0, 0, batch, op.sources});
  upload(backend(), op.guesses[0], {{'A', 0.8F}, {'D', 0.15F}});
  backend().enqueue(op);
  const DraftTree tree = download(backend(), stage.trees)[0];
  EXPECT_EQ(std::string(tree.token + 1, tree.token + tree.size), "ABC");
  EXPECT_NEAR(tree.score[3], 0.2F, 1e-6);
}

// The sizes of 40 trees after trimming. The first is static, and many scores tie.
std::vector<int> trimmed_sizes(Backend& backend, int rows) {
  std::mt19937 random(1);
  Arena arena(backend);
  std::vector<DraftTree> trees(40);
  for (DraftTree& tree : trees) {
    tree.plant(0, kMaxNodes, kMaxNodes);
    for (int node = 0, size = 1 + static_cast<int>(random() % 63); node < size; ++node)
      tree.add_child(node, 0, tree.score[node] * (1 - static_cast<float>(random() % 4) / 8));
  }
  std::vector<SequencePlan> seqs(trees.size());
  seqs[0].is_static = true;
  const TrimTreesOp op{arena.copy_of(seqs), arena.copy_of(trees),
                       arena.copy_of(std::vector{DraftControl{.draft_rows = rows}})};
  backend.enqueue(op);
  std::vector<int> sizes;
  for (const DraftTree& tree : download(backend, op.trees)) {
    EXPECT_EQ(tree.size + tree.trimmed, trees[sizes.size()].size);
    sizes.push_back(tree.size);
  }
  EXPECT_EQ(sizes[0], trees[0].size);
  return sizes;
}

TEST_P(Growing, TrimmingAgreesWithSortingAndFillsItsRows) {
  for (const int rows : {0, 1, 17, 200, 700}) {
    const std::vector<int> sizes = trimmed_sizes(backend(), rows);
    EXPECT_EQ(sizes, trimmed_sizes(*reference_, rows));
    EXPECT_EQ(std::reduce(sizes.begin() + 1, sizes.end()) - 39, rows);
  }
}

FORERUN_TEST_ON(Growing, fast_backends());

}  // namespace
}  // namespace forerun
