#include "backend/conformance.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

// One Gated DeltaNet layer, after its convolution. A row's inputs are random numbers seeded by its token.
class DeltaLayer {
 public:
  DeltaLayer(Backend& backend, DeltaShape shape)
      : stage_(backend, 2, 100),
        cache_{shape, 1, 2, stage_.arena.matrix(DType::kF32, 2, shape.state_floats())} {}

  Rows run(const std::vector<Part>& parts) {
    Backend& backend = stage_.backend;
    const DeltaShape shape = cache_.shape;
    Batch batch = stage_.lay_out(parts);
    Rows mixed;
    Rows pending;
    for (const Row& row : download(backend, batch.rows)) {
      Floats& own = mixed.emplace_back(
          random_floats(row.token, shape.mixed_floats(), 1 / std::sqrt(static_cast<float>(shape.key_width))));
      for (int i = shape.channels(); i < shape.mixed_floats(); ++i) own[i] = 1 - std::abs(own[i]);
      pending.emplace_back(shape.channels()).insert(pending.back().end(), own.begin(), own.end());
    }
    std::vector<int> parents(batch.rows.size);
    for (int node = 0; parts[0].prefill_rows == 0 && node < parts[0].tree.size; ++node)
      parents[node] = parts[0].tree.parent[node];
    batch.ancestry = {stage_.arena.copy_of(parents)};
    pass_ = {cache_,
             0,
             1,
             batch,
             upload_rows(backend, stage_.arena, DType::kF32, pending),
             {},
             upload_rows(backend, stage_.arena, DType::kF32, mixed)};
    const Matrix out = stage_.arena.matrix(DType::kF32, batch.rows.size, shape.values());
    backend.enqueue(DeltaRuleOp{pass_, out});
    return download_rows(backend, out);
  }

  // Accepts the path to `node` in the last pass's only tree.
  void accept(const DraftTree& tree, int node) {
    pass_.outcomes = stage_.arena.copy_of(std::vector{accepting(tree, node)});
    stage_.backend.enqueue(DeltaRuleOp{pass_});
  }

  Floats state() { return download_rows(stage_.backend, cache_.states)[0]; }

 private:
  Stage stage_;
  RecurrentCache cache_;
  Recurrence pass_{};
};

}  // namespace

FORERUN_CONFORMANCE_TEST(DeltaRuleOp, MatchesThePlainStepsInAMixedBatch) {
  std::mt19937 random(1);
  for (const DeltaShape shape : {DeltaShape{1, 2, 128, 64, 4}, {2, 2, 6, 41, 2}}) {
    const std::vector<Token> tokens = random_tokens(20, 1000, random);
    Part tree = decoding(tokens);
    grow_randomly(tree.tree, 12, 1000, random);
    const auto run = [&](Backend& on) {
      DeltaLayer layer(on, shape);
      layer.run({prefilling(tokens, 0, 19), prefilling(tokens, 0, 3)});
      return layer.run({tree, prefilling(tokens, 3, 9)});
    };
    EXPECT_LE(relative_error(run(backend()), run(*reference_)), tolerance_of(DType::kF32)) << shape.key_width;
  }
}

TEST_P(DeltaRuleOpTest, ATreeLeavesTheStateAloneAndACommitHasTheBitsOfAPrompt) {
  std::mt19937 random(2);
  const DeltaShape shape{1, 2, 10, 35, 4};
  for (const int nodes : {2, 9, 30, 64}) {
    std::vector<Token> tokens = random_tokens(7, 1000, random);
    Part part = decoding(tokens);
    grow_randomly(part.tree, nodes, 1000, random);
    if (!part.tree.far_keys_in_place()) part.tree.put_trunk_first();
    DeltaLayer layer(backend(), shape);
    layer.run({prefilling(tokens, 0, 6)});
    const Floats before = layer.state();
    const Rows verified = layer.run({part});
    EXPECT_EQ(layer.state(), before);

    const int last = part.tree.size - 1;
    layer.accept(part.tree, last);
    for (int node = last; node > 0; node = part.tree.parent[node])
      tokens.insert(tokens.begin() + 7, part.tree.token[node]);
    DeltaLayer prompt(backend(), shape);
    EXPECT_EQ(prompt.run({prefilling(tokens, 0, static_cast<int>(tokens.size()))}).back(), verified[last]);
    EXPECT_EQ(prompt.state(), layer.state());
  }
}

using CausalConvOpTest = OnEachBackend;

TEST_P(CausalConvOpTest, MatchesTheReference) {
  for (const DeltaShape shape : {DeltaShape{1, 2, 128, 64, 4}, {2, 2, 6, 41, kMaxTaps}}) {
    const auto mix = [&](Backend& on) {
      constexpr int kRows = 11;
      Stage stage(on, 1, 100);
      const auto random_rows = [&](int seed, int cols) {
        Rows rows;
        for (int row = 0; row < kRows; ++row) rows.push_back(random_floats(seed + row, cols, 2));
        return upload_rows(on, stage.arena, DType::kF32, rows);
      };
      const auto numbers = [&](int count) {
        return stage.arena.copy_of(random_floats(count, count, 1)).data;
      };
      const Recurrence pass{.cache = {shape, 1, 1, stage.arena.matrix(DType::kF32, 1, shape.state_floats())},
                            .layers = 1,
                            .batch = stage.lay_out({prefilling(std::vector<Token>(kRows), 0, kRows)}),
                            .raw = random_rows(100, shape.channels()),
                            .mixed = stage.arena.matrix(DType::kF32, kRows, shape.mixed_floats())};
      const CausalConvOp op{pass,
                            numbers(shape.taps * shape.channels()),
                            random_rows(200, 2 * shape.value_heads),
                            numbers(shape.value_heads),
                            numbers(shape.value_heads + 1),
                            3};
      on.enqueue(op);
      return download_rows(on, pass.mixed);
    };
    EXPECT_LE(relative_error(mix(backend()), mix(*reference_)), tolerance_of(DType::kF32)) << shape.key_width;
  }
}

FORERUN_TEST_ON(CausalConvOpTest, fast_backends());

}  // namespace forerun
