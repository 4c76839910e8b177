#include <map>
#include <numeric>

#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

std::vector<Guess> guess(Backend& backend, const Floats& logits, float temperature) {
  Stage stage(backend, 1, 8);
  Part part = decoding({1, 2});
  part.sampling = {.seed = 5, .temperature = temperature};
  std::vector<Token> tokens(logits.size());
  for (int i = 0; i < std::ssize(tokens); ++i) tokens[i] = 3 * i;
  const Batch batch = stage.lay_out({part});
  const DeviceTable<Guess> guesses = stage.arena.table<Guess>(1, kMaxGuesses);
  backend.guess({stage.sequences, batch, upload_rows(backend, stage.arena, DType::kF32, {logits}),
                 stage.arena.copy_of(tokens), guesses});
  return download(backend, guesses[0]);
}

using Growing = OnEachBackend;

TEST_P(Growing, GuessesAgreeWithSorting) {
  for (const auto& [size, spread] : {std::pair{4, 1.0F}, {200, 3.0F}, {5003, 60.0F}}) {
    for (const float temperature : {0.0F, 0.7F}) {
      const Floats logits = random_floats(size, size, spread);
      const std::vector<Guess> actual = guess(backend(), logits, temperature);
      const std::vector<Guess> expected = guess(*reference_, logits, temperature);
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
  upload(backend(), stage.turns, {Turn{.slot = 0, .cheap_nodes = 7, .max_nodes = 7}});
  Arena& arena = stage.arena;
  GrowJob job{.turns = stage.turns,
              .trees = stage.trees,
              .shapes = arena.span<TreeShape>(1),
              .growths = arena.span<Growth>(1),
              .guesses = arena.table<Guess>(2, 2),
              .batch = {arena.span<forerun::Run>(1),
                        arena.span<Row>(2),
                        arena.table<int>(2, kNearKeys),
                        {},
                        stage.sequences.blocks},
              .sources = arena.span<int>(2)};
  backend().run(
      StartGrowth{stage.sequences, job.turns, job.trees, job.shapes, job.growths, job.batch, job.sources}, 1);
  std::string ran;
  for (job.depth = 1; job.depth <= 3; ++job.depth) {
    const std::vector<Row> rows = download(backend(), job.batch.rows.first(job.depth == 1 ? 1 : 2));
    for (int row = 0; row < std::ssize(rows); ++row) {
      upload(backend(), job.guesses[row], after.at(rows[row].token));
      if (job.depth > 1) ran += static_cast<char>(rows[row].token);
    }
    job.width = job.depth < 3 ? 2 : 0;
    EXPECT_EQ(backend().grow(job), job.width);
  }
  const DraftTree tree = download(backend(), stage.trees)[0];
  EXPECT_EQ(ran, "ABCE");
  EXPECT_EQ(std::string(tree.token + 1, tree.token + tree.size), "ACBEIG");
  EXPECT_EQ(std::vector<int>(tree.parent, tree.parent + tree.size), (std::vector{-1, 0, 1, 0, 3, 4, 2}));
  EXPECT_NEAR(std::reduce(tree.score, tree.score + tree.size), 2.986, 1e-6);
}

FORERUN_TEST_ON(Growing, fast_backends());

}  // namespace
}  // namespace forerun
