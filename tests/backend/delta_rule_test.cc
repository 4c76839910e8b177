#include "backend/conformance.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

constexpr DeltaShape kAwkward{1, 2, 10, 35, 4};
constexpr DeltaShape kDeltaShapes[] = {
    {1, 2, 128, 128, 4}, {2, 2, 6, 41, 2}, {1, 1, 24, 200, kMaxTaps}, {1, 2, 128, 64, 4, /*is_mamba=*/true}};

// One Gated DeltaNet or Mamba-2 layer between its matmuls, with two slots and a snapshot. A row's inputs are
// random numbers seeded by its token. The first head decays slowly, and the others quickly.
class DeltaLayer {
 public:
  DeltaLayer(Backend& backend, DeltaShape shape)
      : stage_(backend, 2, 400),
        cache_{shape, 1, 2, stage_.arena.matrix(DType::kF32, 3, shape.state_floats()),
               stage_.arena.table<SnapshotPoint>(2, 1)},
        filters_(stage_.arena.copy_of(random_floats(1, shape.taps * shape.channels())).data),
        biases_(shape.is_mamba ? stage_.arena.copy_of(random_floats(3, shape.channels())).data : nullptr),
        decay_logs_(stage_.arena.copy_of(Floats{-4, 0.5F}).data),
        decay_biases_(stage_.arena.copy_of(Floats{-1, 1}).data),
        scale_(stage_.arena.copy_of(random_floats(2, shape.value_width)).data) {}

  Rows run(const std::vector<Part>& parts) {
    Backend& backend = stage_.backend;
    Arena& arena = stage_.arena;
    const DeltaShape shape = cache_.shape;
    Batch batch = stage_.lay_out(parts);
    const int rows = batch.rows.size;
    const auto random_inputs = [&](int seed, int cols) {
      Rows inputs;
      for (const Row& row : download(backend, batch.rows))
        inputs.push_back(random_floats(seed + row.token, cols, 2));
      return upload_rows(backend, arena, DType::kF32, inputs);
    };
    std::vector<int> parents(rows);
    for (int node = 0; parts[0].prefill_rows == 0 && node < parts[0].tree.size; ++node)
      parents[node] = parts[0].tree.parent[node];
    batch.ancestry = {arena.copy_of(parents)};
    pass_ = {.cache = cache_,
             .layers = 1,
             .batch = batch,
             .pending = arena.matrix(DType::kF32, kMaxNodes, shape.mixed_floats() + shape.channels()),
             .raw = random_inputs(0, shape.channels() + shape.values()),
             .mixed = arena.matrix(DType::kF32, rows, shape.mixed_floats())};
    const Matrix factors = random_inputs(10'000, 2 * shape.value_heads);
    const Matrix scanned = arena.matrix(DType::kF32, rows, shape.value_heads * shape.value_stride());
    const Matrix out = arena.matrix(backend.traits().activations, rows, shape.values());
    backend.enqueue(CausalConvOp{pass_, filters_, factors, decay_logs_, decay_biases_, biases_});
    backend.enqueue(DeltaRuleOp{pass_, scanned});
    backend.enqueue(FinishDeltaRuleOp{
        {pass_},
        {scanned, shape.value_stride(), pass_.raw, shape.channels(), shape.value_width, scale_, 1e-6F, out}});
    scanned_ = download_rows(backend, scanned);
    return download_rows(backend, out);
  }

  // The delta rule's own outputs in the last pass.
  const Rows& scanned() const { return scanned_; }

  // Accepts the path to `node` in the last pass's only tree.
  void accept(const DraftTree& tree, int node) {
    pass_.outcomes = stage_.arena.copy_of(std::vector{accepting(tree, node)});
    stage_.backend.enqueue(DeltaRuleOp{pass_});
    stage_.backend.enqueue(SaveDeltaInputsOp{pass_});
  }

  // Both concern the first slot.
  void ask_for_snapshot(int length) {
    upload(stage_.backend, cache_.snapshot_points[0], std::vector{SnapshotPoint{length, 0}});
  }
  void restore_snapshot() {
    stage_.backend.enqueue(CopyStateOp{cache_.states.from(2), cache_.states.first(1)});
  }

  Floats state() { return download_rows(stage_.backend, cache_.states)[0]; }

 private:
  Stage stage_;
  RecurrentCache cache_;
  const float* filters_;
  const float* biases_;
  const float* decay_logs_;
  const float* decay_biases_;
  const float* scale_;
  Recurrence pass_{};
  Rows scanned_;
};

// The delta rule's outputs for the tokens from `first` on, when all are one prompt.
Rows scanned_as_prompt(Backend& backend, DeltaShape shape, const std::vector<Token>& tokens, int first) {
  DeltaLayer layer(backend, shape);
  layer.run({prefilling(tokens, 0, static_cast<int>(tokens.size()))});
  return {layer.scanned().begin() + first, layer.scanned().end()};
}

// CUDA rounds five operands to bf16: queries, keys, values, the state and the updates.
float scan_tolerance(const Backend& backend) {
  return backend.traits().name == "cuda" ? 3 * tolerance_of(DType::kBf16) : tolerance_of(DType::kF32);
}

}  // namespace

FORERUN_CONFORMANCE_TEST(DeltaRuleOp, MatchesThePlainStepsInAMixedBatch) {
  std::mt19937 random(1);
  for (const DeltaShape shape : kDeltaShapes) {
    const std::vector<Token> tokens = random_tokens(62, 1000, random);
    Part tree = decoding(tokens);
    grow_randomly(tree.tree, 12, 1000, random);
    const auto run = [&](Backend& on) {
      DeltaLayer layer(on, shape);
      layer.run({prefilling(tokens, 0, 61), prefilling(tokens, 0, 3)});
      layer.run({tree, prefilling(tokens, 3, 40)});
      return layer.scanned();
    };
    EXPECT_LE(relative_error(run(backend()), run(*reference_)), scan_tolerance(backend())) << shape.key_width;
  }
}

// All keys are then the same, which is the hardest case for the triangular solve.
TEST_P(DeltaRuleOpTest, HoldsForARepeatedToken) {
  const std::vector<Token> tokens(100, 7);
  EXPECT_LE(relative_error(scanned_as_prompt(backend(), kDeltaShapes[0], tokens, 0),
                           scanned_as_prompt(*reference_, kDeltaShapes[0], tokens, 0)),
            scan_tolerance(backend()));
}

TEST_P(DeltaRuleOpTest, ATreeAndItsCommitHaveTheBitsOfAPromptAtEveryOffsetInAChunk) {
  std::mt19937 random(2);
  for (int cached = 1; cached <= 2 * kDeltaChunk + 1; ++cached) {
    const std::vector<Token> before = random_tokens(cached + 1, 1000, random);
    Part part = decoding(before);
    grow_randomly(part.tree, std::array{2, 9, 30, 64, 12}[cached % 5], 1000, random);
    if (!part.tree.far_keys_in_place()) part.tree.put_trunk_first();
    DeltaLayer layer(backend(), kAwkward);
    layer.run({prefilling(before, 0, cached)});
    const Floats state = layer.state();
    layer.run({part});
    EXPECT_EQ(layer.state(), state);
    for (int node = part.tree.size - 1; node >= 0; node -= 5) {
      EXPECT_EQ(layer.scanned()[node],
                scanned_as_prompt(backend(), kAwkward, with_path(before, part.tree, node), 0).back())
          << "node " << node << " after " << cached;
    }

    const int last = part.tree.size - 1;
    layer.accept(part.tree, last);
    std::vector<Token> tokens = with_path(before, part.tree, last);
    const auto accepted = static_cast<int>(tokens.size());
    tokens.resize(accepted + kDeltaChunk + 1, 5);
    layer.run({prefilling(tokens, accepted, kDeltaChunk + 1)});
    EXPECT_EQ(layer.scanned(), scanned_as_prompt(backend(), kAwkward, tokens, accepted)) << cached;
  }
}

TEST_P(DeltaRuleOpTest, ASnapshotContinuesWithTheSameBits) {
  std::mt19937 random(3);
  const std::vector<Token> tokens = random_tokens(70, 1000, random);
  for (int cut = 20; cut <= 49; ++cut) {
    DeltaLayer layer(backend(), kAwkward);
    layer.ask_for_snapshot(32);
    layer.run({prefilling(tokens, 0, cut)});
    layer.run({prefilling(tokens, cut, 70 - cut)});
    layer.restore_snapshot();
    layer.run({prefilling(tokens, 32, 38)});
    EXPECT_EQ(layer.scanned(), scanned_as_prompt(backend(), kAwkward, tokens, 32)) << cut;
  }
}

FORERUN_CONFORMANCE_TEST(CausalConvOp, GivesARowTheSameBitsInAnyChunkAndInAPlainStep) {
  std::mt19937 random(4);
  const std::vector<Token> tokens = random_tokens(301, 1000, random);
  for (const DeltaShape shape : kDeltaShapes) {
    const Rows whole = DeltaLayer(backend(), shape).run({prefilling(tokens, 0, 301)});
    DeltaLayer layer(backend(), shape);
    for (int cached = 0, rows = 1; cached + rows <= 301; cached += rows, rows = cached < 35 ? 1 : rows + 1) {
      const Part part = rows == 1 && cached > 0 ? decoding({tokens.begin(), tokens.begin() + cached + 1})
                                                : prefilling(tokens, cached, rows);
      ASSERT_EQ(layer.run({part}), Rows(whole.begin() + cached, whole.begin() + cached + rows)) << cached;
    }
  }
}

FORERUN_CONFORMANCE_TEST(FinishDeltaRuleOp, GivesTheNormedAndGatedOutputsOfTheReference) {
  std::mt19937 random(5);
  const std::vector<Token> tokens = random_tokens(20, 1000, random);
  for (const DeltaShape shape : kDeltaShapes) {
    const auto run = [&](Backend& on) { return DeltaLayer(on, shape).run({prefilling(tokens, 0, 20)}); };
    EXPECT_LE(relative_error(run(backend()), run(*reference_)),
              scan_tolerance(backend()) + tolerance_of(backend().traits().activations))
        << shape.key_width;
  }
}

}  // namespace forerun
