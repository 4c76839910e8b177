#include <algorithm>

#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

constexpr int kVocabulary = 1000;

struct Shape {
  Heads heads;
  int window = 0;
  bool normed = false;
  bool has_sinks = false;  // and norms its values
};

const Shape kShapes[] = {{{15, 5, 64}},
                         {{8, 2, 128}, 0, true},
                         {{2, 2, 6}, 5},
                         {{9, 1, 80}, 150, true},
                         {{.queries = 6, .kv = 2, .width = 128, .is_int8 = true}, 0, true},
                         {{.queries = 3, .kv = 3, .width = 38, .is_int8 = true}, 70},
                         {{4, 2, 64}, 40, false, true},
                         {{2, 1, 256}, 0, true, true},
                         {{.queries = 1, .kv = 1, .width = 510, .is_int8 = true}, 90},
                         {{18, 2, 130}, 60}};

// One attention layer, whose rows' queries, keys and values follow from their tokens.
class Layer {
 public:
  Layer(Backend& backend, Shape shape, int slots, int max_length)
      : stage_(backend, slots, max_length), shape_(shape), max_length_(max_length + kMaxNodes) {
    shape_.heads.stride = backend.head_stride(shape.heads);
    cache_ = {.heads = shape_.heads, .layers = 1, .blocks = stage_.blocks};
    cache_.data =
        stage_.arena.span<Bf16>(static_cast<int>(cache_.layer(0).block_size()) * stage_.blocks).data;
  }

  // The rows' outputs, or nothing with `store_only`.
  Rows run(const std::vector<Part>& parts, bool store_only = false, int padding = 0) {
    Backend& backend = stage_.backend;
    Arena arena(backend);
    const Heads heads = shape_.heads;
    batch_ = stage_.lay_out(parts, padding);
    const int rows = batch_.rows.size;
    Rows projected;
    for (const Row& row : download(backend, batch_.rows))
      projected.push_back(random_floats(row.token, (heads.queries + 2 * heads.kv) * heads.width, 2));

    Rotary rotary{.rotations = arena.matrix(DType::kF32, rows, heads.width)};
    if (shape_.normed) {
      rotary.query_norm = {arena.copy_of(random_floats(1, heads.width, 2)).data, 1e-6F};
      rotary.key_norm = {arena.copy_of(random_floats(2, heads.width, 2)).data, 1e-6F};
    }
    KvLayer seen = cache_.layer(0, shape_.window);
    if (shape_.has_sinks) {
      seen.sinks = arena.copy_of(random_floats(4, heads.queries, 6)).data;
      rotary.value_norm = {arena.copy_of(random_floats(5, heads.width, 2)).data, 1e-6F};
    }
    const Matrix in = upload_rows(backend, arena, DType::kF32, projected);
    const Matrix queries = arena.matrix(backend.traits().queries, rows, heads.queries * heads.stride);
    const Matrix out = arena.matrix(backend.traits().activations, rows, heads.queries * heads.width);
    AttentionSpace space{.max_rows = rows, .max_length = max_length_};
    space.scratch = arena.raw(backend.attention_scratch_bytes(heads, space));
    backend.enqueue(
        RopeTableOp{batch_.rows, arena.copy_of(random_floats(3, heads.width / 2)), 1, rotary.rotations});
    backend.enqueue(RopeAndStoreKvOp{in, rotary, cache_.layer(0), batch_, queries});
    if (!store_only) backend.enqueue(AttentionOp{queries, seen, batch_, space, out});
    return download_rows(backend, out.first(store_only ? 1 : rows - padding));
  }

  // Accepts the path to `node` in the last round's first tree.
  void accept(const DraftTree& tree, int node) {
    Outcome outcome{.count = tree.depth[node] + 1};
    for (; node > 0; node = tree.parent[node])
      outcome.path[tree.depth[node]] = static_cast<std::int8_t>(node);
    stage_.backend.enqueue(MoveKvOp{cache_, batch_, stage_.arena.copy_of(std::vector{outcome})});
  }

 private:
  Stage stage_;
  Shape shape_;
  int max_length_;
  KvCache cache_;
  Batch batch_;
};

std::vector<Token> with_path(std::vector<Token> tokens, const DraftTree& tree, int node) {
  const auto length = std::ssize(tokens);
  for (; node > 0; node = tree.parent[node]) tokens.insert(tokens.begin() + length, tree.token[node]);
  return tokens;
}

using Attention = OnEachBackend;

// Queries and weights in bf16 cost more than the output's one rounding. In fp32, what is left is the odd key
// that rounds the other way on its way into the cache.
float tolerance(const Backend& backend) {
  return backend.traits().queries == DType::kBf16 ? 1.5e-2F
                                                  : tolerance_of(backend.traits().activations) + 1e-3F;
}

TEST_P(Attention, MatchesThePlainFormulaInAMixedBatch) {
  std::mt19937 random(1);
  for (const Shape& shape : kShapes) {
    const std::vector<Token> a = random_tokens(200, kVocabulary, random);
    const std::vector<Token> b = random_tokens(40, kVocabulary, random);
    Part tree = decoding(a);
    grow_randomly(tree.tree, 30, kVocabulary, random);
    const auto run = [&](Backend& on) {
      Layer layer(on, shape, 3, 200);
      layer.run({prefilling(a, 0, 199), prefilling(b, 0, 3)}, true);
      return layer.run({tree, prefilling(b, 3, 37), prefilling(a, 0, 1)}, false, 4);
    };
    EXPECT_LE(relative_error(run(backend()), run(*reference_)), tolerance(backend())) << shape.heads.width;
  }
}

TEST_P(Attention, GivesARowTheSameBitsInAnyChunk) {
  std::mt19937 random(2);
  const auto threaded = with_threads(3);
  for (const Shape& shape : {kShapes[1], kShapes[2], kShapes[3], kShapes[5], kShapes[7]}) {
    const std::vector<Token> tokens = random_tokens(290, kVocabulary, random);
    const Rows whole = Layer(backend(), shape, 1, 290).run({prefilling(tokens, 0, 290)});
    Layer layer(*threaded, shape, 1, 290);
    for (int cached = 0, rows = 0; cached < 290; cached += rows) {
      rows = std::min(random() % 2 == 0 ? 1 : 1 + static_cast<int>(random() % 60), 290 - cached);
      ASSERT_EQ(layer.run({prefilling(tokens, cached, rows)}),
                Rows(whole.begin() + cached, whole.begin() + cached + rows))
          << cached;
    }
  }
}

TEST_P(Attention, GivesARowTheSameBitsAmongManyShortRuns) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA has a schedule for those";
  constexpr int kRuns = 140;
  constexpr int kLength = 300;
  std::mt19937 random(5);
  const std::vector<Token> tokens = random_tokens(kLength, kVocabulary, random);
  for (const Shape& shape : {kShapes[0], kShapes[1], kShapes[2], kShapes[3], kShapes[4], kShapes[6]}) {
    const Rows whole = Layer(backend(), shape, 1, kLength).run({prefilling(tokens, 0, kLength)});
    std::vector<Part> before;
    std::vector<Part> parts;
    Rows expected;
    for (int run = 0; run < kRuns; ++run) {
      const int cached = 1 + run * 2;
      const int rows = run % 4 > 0 ? 1 : 1 + static_cast<int>(random() % 20);
      before.push_back(prefilling(tokens, 0, cached));
      parts.push_back(prefilling(tokens, cached, rows));
      expected.insert(expected.end(), whole.begin() + cached, whole.begin() + cached + rows);
    }
    Layer layer(backend(), shape, kRuns, kLength);
    layer.run(before, true);
    ASSERT_EQ(layer.run(parts, false, 3), expected) << shape.heads.width;
  }
}

TEST_P(Attention, GivesATreeNodeTheBitsOfItsPathAsAPromptAndCommitsIt) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 10; ++trial) {
    const Shape& shape = kShapes[trial % std::size(kShapes)];
    const int length =
        trial < 4 ? 1 + static_cast<int>(random() % 20) : 110 + static_cast<int>(random() % 40);
    const std::vector<Token> tokens = random_tokens(length, kVocabulary, random);
    Part part = decoding(tokens);
    grow_randomly(part.tree, kMaxNodes, kVocabulary, random);
    part.tree.put_trunk_first();
    Layer speculative(backend(), shape, 1, length + kMaxNodes);
    Layer plain(backend(), shape, 1, length + kMaxNodes);
    for (Layer* layer : {&speculative, &plain}) layer->run({prefilling(tokens, 0, length)}, true);
    const Rows nodes = speculative.run({part});

    std::vector<Token> path;
    for (const int node : {0, part.tree.size / 3, part.tree.size * 2 / 3, part.tree.size - 1}) {
      path = with_path(tokens, part.tree, node);
      ASSERT_EQ(nodes[node], plain.run({prefilling(path, length - 1, part.tree.depth[node] + 1)}).back())
          << trial << ' ' << node;
    }
    speculative.accept(part.tree, part.tree.size - 1);
    path.push_back(7);
    ASSERT_EQ(speculative.run({decoding(path)}), plain.run({decoding(path)})) << trial;
  }
}

// Past the positions at which CUDA's segments grow, alone and in a chunk for each of its schedules.
TEST_P(Attention, HoldsInALongContext) {
  std::mt19937 random(4);
  const int length = 10'400;
  const std::vector<Token> tokens = random_tokens(length, kVocabulary, random);
  for (const Shape& shape : {Shape{{2, 1, 16}}, Shape{{1, 1, 66}, 3000}, Shape{{1, 1, 130}}}) {
    const auto last_row = [&](Backend& on, std::initializer_list<int> chunks) {
      Layer layer(on, shape, 1, length);
      layer.run({prefilling(tokens, 0, length)}, true);
      Rows results;
      for (const int rows : chunks)
        results.push_back(layer.run({prefilling(tokens, length - rows, rows)}).back());
      return results;
    };
    const Rows results = backend().traits().runs_ahead() ? last_row(backend(), {1, 30, 128, 130})
                                                         : last_row(backend(), {1, 9});
    EXPECT_EQ(results, Rows(results.size(), results[0]));
    EXPECT_LE(relative_error({results[0]}, last_row(*reference_, {1})), tolerance(backend()));
  }
}

FORERUN_TEST_ON(Attention, fast_backends());

}  // namespace
}  // namespace forerun
