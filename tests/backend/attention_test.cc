#include <algorithm>

#include "backend/conformance.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

constexpr int kVocabulary = 1000;

struct Shape {
  Heads heads;
  int window = 0;
  bool normed = false;
  bool has_sinks = false;  // also turns on the value norm
  float gain = 1;          // of the query and key norms
  float turn = 1;          // the largest RoPE frequency
};

const Shape kShapes[] = {{{15, 5, 64}},
                         {{8, 2, 128}, 0, true},
                         {{2, 2, 6}, 5},
                         {{9, 1, 80}, 150, true},
                         {{.queries = 6, .kv = 2, .head_dim = 128, .is_int8 = true}, 0, true},
                         {{.queries = 3, .kv = 3, .head_dim = 38, .is_int8 = true}, 70},
                         {{4, 2, 64}, 40, false, true},
                         {{2, 1, 256}, 0, true, true},
                         {{.queries = 1, .kv = 1, .head_dim = 510, .is_int8 = true}, 90},
                         {{18, 2, 130}, 60},
                         {{12, 2, 250}, 150},
                         {{16, 4, 128}, 0, true},
                         {{.queries = 4, .kv = 4, .head_dim = 40, .is_int8 = true}},
                         {{6, 2, 500}, 200, true, true}};

// An attention layer and its KV cache. A row's queries, keys and values are random, seeded by its token.
class Layer {
 public:
  Layer(Backend& backend, Shape shape, int slots, int max_length, int cache_layers = 1)
      : stage_(backend, slots, max_length),
        arena_(backend),
        shape_(shape),
        max_length_(max_length + kMaxNodes) {
    shape_.heads.stride = backend.head_stride(shape.heads);
    cache_ = {.heads = shape_.heads, .layers = cache_layers, .blocks = stage_.blocks};
    cache_.data =
        stage_.arena.span<Bf16>(static_cast<int>(cache_.layer(0).block_size()) * stage_.blocks * cache_layers)
            .data;
  }

  // Returns the rows' outputs. With `store_only`, it only fills the cache.
  Rows run(const std::vector<Part>& parts, bool store_only = false, int padding = 0) {
    Backend& backend = stage_.backend;
    Arena& arena = arena_ = Arena(backend);
    const Heads heads = shape_.heads;
    batch_ = stage_.lay_out(parts, padding);
    batch_.is_small = is_small;
    const int rows = batch_.rows.size;
    Rows projected;
    for (const Row& row : download(backend, batch_.rows))
      projected.push_back(random_floats(row.token + cache_layer * kVocabulary,
                                        (heads.queries + 2 * heads.kv) * heads.head_dim, 2));

    Rotary rotary{.rotations = arena.matrix(DType::kF32, rows, heads.head_dim)};
    if (shape_.normed) {
      rotary.query_norm = {arena.copy_of(random_floats(1, heads.head_dim, 2 * shape_.gain)).data, 1e-6F};
      rotary.key_norm = {arena.copy_of(random_floats(2, heads.head_dim, 2 * shape_.gain)).data, 1e-6F};
    }
    KvLayer seen = cache_.layer(cache_layer, shape_.window);
    if (shape_.has_sinks) {
      seen.sinks = arena.copy_of(random_floats(4, heads.queries, 6)).data;
      rotary.value_norm = {arena.copy_of(random_floats(5, heads.head_dim, 2)).data, 1e-6F};
    }
    queries_ = arena.matrix(backend.traits().queries, rows, heads.queries * heads.stride);
    const Matrix out = arena.matrix(backend.traits().activations, rows, heads.queries * heads.head_dim);
    AttentionSpace space{.max_rows = rows, .max_length = max_length_};
    space.scratch = arena.raw(backend.attention_scratch_bytes(heads, space));
    backend.enqueue(RopeTableOp{batch_.rows, arena.copy_of(random_floats(3, heads.head_dim / 2, shape_.turn)),
                                1, rotary.rotations});
    const auto rope_and_store = [&](int query_heads, int kv_heads) {
      KvLayer target = cache_.layer(cache_layer);
      target.heads.queries = query_heads;
      target.heads.kv = kv_heads;
      Rows in;
      for (const Floats& row : projected) {
        const auto first_key = row.begin() + heads.queries * heads.head_dim;
        in.emplace_back(first_key - query_heads * heads.head_dim, first_key + 2 * kv_heads * heads.head_dim);
      }
      backend.enqueue(
          RopeAndStoreKvOp{upload_rows(backend, arena, DType::kF32, in), rotary, target, batch_, queries_});
    };
    if (separate_queries) rope_and_store(heads.queries, 0);
    rope_and_store(separate_queries ? 0 : heads.queries, heads.kv);
    Batch attended = batch_;
    if (is_bidirectional) {
      attended = {batch_.runs, arena.span<Row>(rows), arena.table<int>(rows, kNearKeys), {}, batch_.blocks};
      attended.shares_keys = shares_keys;
      backend.enqueue(LayOutPromptsOp{arena.span<Token>(rows), batch_, attended});
    }
    log_sums_ = arena.span<float>(rows * heads.queries);
    if (!store_only) backend.enqueue(AttentionOp{queries_, seen, attended, space, out, log_sums_.data});
    return download_rows(backend, out.first(store_only ? 1 : rows - padding));
  }

  // The last run's rotated queries, one row for each head, without the zeros that pad it.
  Rows queries() {
    const Heads heads = shape_.heads;
    Rows result;
    for (const Floats& row : download_rows(stage_.backend, queries_)) {
      for (auto head = row.begin(); head != row.end(); head += heads.stride) {
        result.emplace_back(head, head + heads.head_dim);
        EXPECT_EQ(Floats(head + heads.head_dim, head + heads.stride), Floats(heads.stride - heads.head_dim));
      }
    }
    return result;
  }

  // Of the last run's last row, by head.
  Floats last_log_sums() {
    const Floats all = download(stage_.backend, log_sums_);
    Floats last;
    for (int i = batch_.rows.size - 1; i < std::ssize(all); i += batch_.rows.size) last.push_back(all[i]);
    return last;
  }

  // Takes one outcome for each part of the last run.
  void accept(const std::vector<Outcome>& outcomes) {
    stage_.backend.enqueue(MoveKvOp{cache_, batch_, stage_.arena.copy_of(outcomes)});
  }

  // Leaves in the cache what a request that overflowed would: every value and every scale is a NaN.
  void spoil_cache() {
    const std::vector<Bf16> nans(cache_.layer(0).block_size() * stage_.blocks, Bf16{0xffff});
    stage_.backend.upload(cache_.data, nans.data(), sizeof(Bf16) * nans.size());
  }

  int cache_layer = 0;
  bool is_small = false;
  bool is_bidirectional = false;
  bool shares_keys = false;
  bool separate_queries = false;  // one op rotates the queries, and another stores the keys and values

 private:
  Stage stage_;
  Arena arena_;  // for the buffers of one run
  Shape shape_;
  int max_length_;
  KvCache cache_;
  Batch batch_;
  Matrix queries_;
  DeviceSpan<float> log_sums_;
};

// With bf16 queries, their rounding and that of the softmax weights dominate. With fp32 queries, the extra
// error comes from the occasional key that rounds the other way as it enters the cache.
float tolerance(const Backend& backend) {
  return backend.traits().queries == DType::kBf16 ? 1.5e-2F
                                                  : tolerance_of(backend.traits().activations) + 1e-3F;
}

}  // namespace

FORERUN_CONFORMANCE_TEST(AttentionOp, MatchesThePlainFormulaInAMixedBatch) {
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
    EXPECT_LE(relative_error(run(backend()), run(*reference_)), tolerance(backend())) << shape.heads.head_dim;
  }
}

TEST_P(AttentionOpTest, AttendsInBothDirectionsWithTheSameBitsInEitherKernel) {
  std::mt19937 random(8);
  for (const Heads heads : {Heads{3, 3, 72}, Heads{2, 2, 32}, Heads{6, 2, 128}, Heads{2, 1, 256}}) {
    const std::vector<Token> tokens = random_tokens(421, kVocabulary, random);
    const auto run = [&](Backend& on, bool shares_keys) {
      Layer layer(on, {heads}, 3, 421);
      layer.is_bidirectional = true;
      layer.shares_keys = shares_keys;
      return layer.run({prefilling(tokens, 0, 421), prefilling(tokens, 0, 5), prefilling(tokens, 0, 144)});
    };
    const Rows shared = run(backend(), true);
    EXPECT_LE(relative_error(shared, run(*reference_, false)), tolerance(backend())) << heads.head_dim;
    EXPECT_EQ(shared, run(backend(), false)) << heads.head_dim;
  }
}

TEST_P(AttentionOpTest, GivesARowTheSameBitsInAnyChunk) {
  std::mt19937 random(2);
  const auto threaded = with_threads(3);
  for (const Shape& shape : {kShapes[1], kShapes[2], kShapes[3], kShapes[5], kShapes[7], kShapes[10],
                             kShapes[11], kShapes[12], kShapes[13]}) {
    const std::vector<Token> tokens = random_tokens(290, kVocabulary, random);
    const Rows whole = Layer(backend(), shape, 1, 290).run({prefilling(tokens, 0, 290)});
    Layer layer(*threaded, shape, 1, 290);
    for (int cached = 0, rows = 0; cached < 290; cached += rows) {
      rows = std::min(random() % 2 == 0 ? 1 : 1 + static_cast<int>(random() % 60), 290 - cached);
      layer.is_small = cached % 2 == 0;
      ASSERT_EQ(layer.run({prefilling(tokens, cached, rows)}),
                Rows(whole.begin() + cached, whole.begin() + cached + rows))
          << cached;
    }
  }
}

TEST_P(AttentionOpTest, GivesARowTheSameBitsAmongManyShortRuns) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA has a separate kernel for many short sequences";
  constexpr int kRuns = 140;
  constexpr int kLength = 300;
  std::mt19937 random(5);
  const std::vector<Token> tokens = random_tokens(kLength, kVocabulary, random);
  for (const Shape& shape :
       {kShapes[0], kShapes[1], kShapes[2], kShapes[3], kShapes[4], kShapes[6], kShapes[7], kShapes[10]}) {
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
    ASSERT_EQ(layer.run(parts, false, 3), expected) << shape.heads.head_dim;
  }
}

TEST_P(AttentionOpTest, GivesATreeNodeTheBitsOfItsPathAsAPromptAndCommitsIt) {
  std::mt19937 random(3);
  for (int trial = 0; trial < std::ssize(kShapes); ++trial) {
    const Shape& shape = kShapes[trial];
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
    speculative.is_small = true;
    ASSERT_EQ(speculative.run({part}), nodes) << trial;

    std::vector<Token> path;
    for (const int node : {0, part.tree.size / 3, part.tree.size * 2 / 3, part.tree.size - 1}) {
      path = with_path(tokens, part.tree, node);
      ASSERT_EQ(nodes[node], plain.run({prefilling(path, length - 1, part.tree.depth[node] + 1)}).back())
          << trial << ' ' << node;
    }
    speculative.accept({accepting(part.tree, part.tree.size - 1)});
    path.push_back(7);
    ASSERT_EQ(speculative.run({decoding(path)}), plain.run({decoding(path)})) << trial;
  }
}

// The first segment of keys ends at 128, on the CPU and with CUDA.
TEST_P(AttentionOpTest, GivesATreeNodeItsBitsAtEveryOffsetFromASegmentsEnd) {
  std::mt19937 random(8);
  for (const Shape& shape :
       {Shape{{3, 1, 32}}, Shape{{.queries = 2, .kv = 1, .head_dim = 16, .is_int8 = true}, 9}}) {
    const std::vector<Token> tokens = random_tokens(146, kVocabulary, random);
    Layer speculative(backend(), shape, 1, 160);
    Layer plain(backend(), shape, 1, 160);
    for (int length = 112; length <= 146; ++length) {
      const std::vector<Token> prompt(tokens.begin(), tokens.begin() + length);
      Part part = decoding(prompt);
      grow_randomly(part.tree, 12, kVocabulary, random);
      for (Layer* layer : {&speculative, &plain}) layer->run({prefilling(prompt, 0, length)}, true);
      const Rows nodes = speculative.run({part});
      for (int node = 0; node < part.tree.size; ++node) {
        const Part path =
            prefilling(with_path(prompt, part.tree, node), length - 1, part.tree.depth[node] + 1);
        ASSERT_EQ(nodes[node], plain.run({path}).back()) << length << ' ' << node;
      }
    }
  }
}

TEST_P(AttentionOpTest, IgnoresWhatEarlierRequestsLeftInItsBlocks) {
  if (GetParam() == "cuda") GTEST_SKIP() << "the CPU kernel multiplies whole lines, and must mask their ends";
  std::mt19937 random(9);
  for (const Shape& shape : {kShapes[0], kShapes[4], kShapes[6]}) {
    const std::vector<Token> tokens = random_tokens(36, kVocabulary, random);
    Part tree = decoding(tokens);
    grow_randomly(tree.tree, 8, kVocabulary, random);
    Layer clean(backend(), shape, 1, 36);
    Layer spoilt(backend(), shape, 1, 36);
    spoilt.spoil_cache();
    for (const Part& part :
         {prefilling(tokens, 0, 1), prefilling(tokens, 1, 18), prefilling(tokens, 19, 16), tree})
      EXPECT_EQ(spoilt.run({part}), clean.run({part})) << shape.heads.head_dim;
  }

  // As in a drafter's ring buffer, the cells before the window were never written.
  const std::vector<Token> tokens = random_tokens(70, kVocabulary, random);
  Layer clean(backend(), kShapes[6], 1, 70);
  Layer spoilt(backend(), kShapes[6], 1, 70);
  spoilt.spoil_cache();
  for (Layer* layer : {&clean, &spoilt}) layer->run({prefilling(tokens, 21, 39)}, true);
  EXPECT_EQ(spoilt.run({prefilling(tokens, 60, 10)}), clean.run({prefilling(tokens, 60, 10)}));
}

// A key that scores far above all earlier ones makes a kernel rescale its sums, which is otherwise rare.
TEST_P(AttentionOpTest, GivesTheSameBitsWhenScoresDifferWidely) {
  std::mt19937 random(8);
  const int length = 2700;
  const std::vector<Token> tokens = random_tokens(length, kVocabulary, random);
  for (const int head_dim : {128, 256, 512}) {
    const auto last_rows = [&](int rows) {
      Layer layer(backend(), {.heads = {2, 1, head_dim}, .normed = true, .gain = 5}, 1, length);
      layer.run({prefilling(tokens, 0, length)}, true);
      const Rows results = layer.run({prefilling(tokens, length - rows, rows)});
      return Rows(results.end() - 8, results.end());
    };
    EXPECT_EQ(last_rows(140), last_rows(8)) << head_dim;
    if (GetParam() != "cuda") break;
  }
}

// Without RoPE, a repeated token gives all keys of a head one score, which is here some hundreds above or
// below zero.
TEST_P(AttentionOpTest, HoldsWhenAllScoresAreFarFromZero) {
  std::vector<Token> tokens(420, 3);
  std::fill(tokens.begin() + 300, tokens.end(), 5);
  for (const int head_dim : {128, 512}) {
    const auto last_rows = [&](Backend& on, int end, int rows) {
      Layer layer(on, {.heads = {16, 4, head_dim}, .normed = true, .gain = 9, .turn = 0}, 1, 420);
      layer.run({prefilling(tokens, 0, end)}, true);
      const Rows results = layer.run({prefilling(tokens, end - rows, rows)});
      return Rows(results.end() - 2, results.end());
    };
    EXPECT_LE(relative_error(last_rows(backend(), 300, 2), last_rows(*reference_, 300, 2)),
              tolerance(backend()));
    for (const int end : {300, 420})
      EXPECT_EQ(last_rows(backend(), end, 140), last_rows(backend(), end, 2)) << end;
    if (GetParam() != "cuda") break;
  }
}

// CUDA splits the keys into segments, which get longer in a context of this length. The chunk sizes reach
// each of its attention kernels.
TEST_P(AttentionOpTest, HoldsInALongContext) {
  std::mt19937 random(4);
  const int length = 10'400;
  const std::vector<Token> tokens = random_tokens(length, kVocabulary, random);
  for (const Shape& shape : {Shape{{2, 1, 16}}, Shape{{1, 1, 66}, 3000}, Shape{{1, 1, 130}},
                             Shape{{3, 1, 256}}, Shape{{1, 1, 512}}}) {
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

// Each back end has its own cache layout, so the stored keys and values are read back through attention.
FORERUN_CONFORMANCE_TEST(RopeAndStoreKvOp, MatchesTheReferenceWithQueriesAndKvTogetherOrApart) {
  std::mt19937 random(6);
  const std::vector<Token> tokens = random_tokens(19, kVocabulary, random);
  std::vector<Part> parts{prefilling(tokens, 0, 19), decoding({5})};
  grow_randomly(parts[1].tree, 6, kVocabulary, random);
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(shape.heads.head_dim);
    Layer together(backend(), shape, 2, 19);
    Layer plain(*reference_, shape, 2, 19);
    const Rows out = together.run(parts, false, 2);
    EXPECT_LE(relative_error(out, plain.run(parts, false, 2)), tolerance(backend()));
    EXPECT_LE(relative_error(together.queries(), plain.queries()), tolerance_of(backend().traits().queries));

    Layer apart(backend(), shape, 2, 19);
    apart.separate_queries = true;
    EXPECT_EQ(apart.run(parts, false, 2), out);
  }
}

FORERUN_CONFORMANCE_TEST(MoveKvOp, LeavesEveryLayerAsIfTheAcceptedPathsHadBeenPrompts) {
  constexpr int kCacheLayers = 3;
  std::mt19937 random(7);
  const std::vector<Token> tokens =
      random_tokens(14, kVocabulary, random);  // the tree crosses into a new block
  Part part = decoding(tokens);
  for (const int parent : {0, 0, 2, 2, 3, 1, 5, 5}) part.tree.add_child(parent, part.tree.size, 0);
  std::vector<Outcome> outcomes;
  std::vector<Part> next;
  std::vector<Part> prompts;
  // The path to node 8 is 0, 2, 3, 5, 8, so cells 2 and 3 must be read before they are overwritten.
  for (const int node : {8, 0, 6}) {
    outcomes.push_back(accepting(part.tree, node));
    std::vector<Token> text = with_path(tokens, part.tree, node);
    prompts.push_back(prefilling(text, 0, static_cast<int>(text.size())));
    text.push_back(99);
    next.push_back(decoding(text));
  }
  for (const Shape& shape : kShapes) {
    const auto next_outputs = [&](Backend& on, bool speculates) {
      Layer layer(on, shape, 3, 20, kCacheLayers);
      for (layer.cache_layer = 0; layer.cache_layer < kCacheLayers; ++layer.cache_layer) {
        layer.run(speculates ? std::vector(3, prefilling(tokens, 0, 13)) : prompts, true);
        if (speculates) layer.run({part, part, part}, true);
      }
      if (speculates) layer.accept(outcomes);
      Rows outputs;
      for (layer.cache_layer = 0; layer.cache_layer < kCacheLayers; ++layer.cache_layer) {
        for (const Floats& row : layer.run(next)) outputs.push_back(row);
      }
      return outputs;
    };
    const Rows moved = next_outputs(backend(), true);
    EXPECT_EQ(moved, next_outputs(backend(), false)) << shape.heads.head_dim;
    EXPECT_LE(relative_error(moved, next_outputs(*reference_, true)), tolerance(backend()))
        << shape.heads.head_dim;
  }
}

TEST_P(AttentionOpTest, ReportsTheLogarithmOfEachSoftmaxsSumWithTheSameBitsInAnyChunk) {
  std::mt19937 random(1);
  const std::vector<Token> tokens = random_tokens(300, kVocabulary, random);
  for (const Shape& shape : kShapes) {
    const auto log_sums = [&](Backend& on, int rows) {
      Layer layer(on, shape, 1, 300);
      layer.run({prefilling(tokens, 0, 300 - rows)}, true);
      layer.run({prefilling(tokens, 300 - rows, rows)});
      return layer.last_log_sums();
    };
    const Floats alone = log_sums(backend(), 1);
    EXPECT_LE(relative_error({alone}, {log_sums(*reference_, 1)}), tolerance(backend()));
    for (const int rows : {9, 140}) EXPECT_EQ(log_sums(backend(), rows), alone) << shape.heads.head_dim;
  }
}

}  // namespace forerun
