#include <algorithm>
#include <numeric>

#include "backend/conformance.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

// A batch of a tree, a prompt chunk and a padding row, over an MLA cache of random values.
class MlaScene {
 public:
  MlaScene(Backend& backend, MlaShape shape, int cached = 0, int chunk = 21)
      : stage(backend, 2, std::max(1100, cached + chunk + 20)),
        shape_(shape),
        max_length_(std::max(1100, cached + chunk + 20)) {
    std::mt19937 random(1);
    Part tree = decoding(std::vector<Token>(shape.index_top_k > 0 ? 1000 : 300));
    grow_randomly(tree.tree, 12, 50, random);
    batch = stage.lay_out({tree, prefilling(std::vector<Token>(cached + chunk + 9), cached, chunk)}, 1);
    stored = random_rows(2, stage.blocks * kBlockTokens, shape.cell_width());
    cells = {static_cast<Bf16*>(upload_rows(backend, stage.arena, DType::kBf16, stored).data),
             shape.cell_width()};
  }

  Matrix random_matrix(int seed, int rows, int cols) {
    return upload_rows(stage.backend, stage.arena, DType::kF32, random_rows(seed, rows, cols));
  }

  // With `log_ratio`, entries stand for groups of tokens. Compressed ones reuse the cells of tokens here.
  void group(int log_ratio, bool are_compressed) {
    entries_ = {log_ratio, are_compressed ? batch.blocks : DeviceTable<int>{}};
  }

  DeviceTable<int> select() {
    const int rows = batch.rows.size;
    const IndexerTopKOp op{
        shape_,
        batch,
        random_matrix(3, rows, shape_.index_heads * shape_.index_head_dim),
        random_matrix(4, rows, shape_.index_heads),
        cells,
        stage.arena.table<float>(rows, round_up(1100, kStrideUnit)),
        stage.arena.table<int>(rows,
                               shape_.index_top_k << (entries_.are_compressed() ? 0 : entries_.log_ratio)),
        entries_};
    stage.backend.enqueue(op);
    return op.selected;
  }

  Rows attend(int window, bool has_sinks) {
    const int items = shape_.heads * batch.rows.size;
    const Matrix out = stage.arena.matrix(stage.backend.traits().activations, items, shape_.kv_lora_rank);
    log_sums = stage.arena.span<float>(items);
    stage.backend.enqueue(MlaAttentionOp{
        batch, cells, random_matrix(5, items, shape_.key_width()), 0.3F, out,
        shape_.index_top_k > 0 ? select() : DeviceTable<int>{}, window,
        has_sinks ? stage.arena.copy_of(random_floats(6, shape_.heads, 4)).data : nullptr,
        stage.arena.raw(stage.backend.attention_scratch_bytes({}, {.max_length = max_length_})), max_length_,
        entries_, nullptr, log_sums.data});
    return download_rows(stage.backend, out);
  }

  Stage stage;
  Batch batch;
  Rows stored;
  DeviceTable<Bf16> cells;
  DeviceSpan<float> log_sums;  // of the last attend()

 private:
  MlaShape shape_;
  int max_length_;
  EntryMap entries_;
};

constexpr MlaShape kSparse{
    .heads = 3, .kv_lora_rank = 40, .rope_dim = 8, .index_heads = 2, .index_head_dim = 12, .index_top_k = 17};

// The reference shares this op's code with the CPU, so the oracle is a plain sort. `reference` only provides
// a batch that the host can read.
void expect_the_keys_that_sorting_selects(Backend& backend, Backend& reference, MlaShape shape) {
  MlaScene scene(backend, shape);
  MlaScene plain(reference, shape);
  const int rows = plain.batch.rows.size;
  const std::vector<int> selected =
      download(backend, DeviceSpan<int>{scene.select().data, rows * shape.index_top_k});
  const Rows queries = random_rows(3, rows, shape.index_heads * shape.index_head_dim);
  const Rows weights = random_rows(4, rows, shape.index_heads);
  int checked = 0;
  for (int row = 0; row < rows - 1; ++row) {
    std::vector<int> keys(plain.batch.rows[row].position + 1);
    if (std::ssize(keys) <= shape.index_top_k) continue;
    std::iota(keys.begin(), keys.end(), 0);
    std::vector<double> scores(keys.size());
    for (const int key : keys) {
      const float* cell = &plain.stored[cell_at(plain.batch, row, key)][shape.key_width()];
      for (int head = 0; head < shape.index_heads; ++head) {
        const float* query = &queries[row][shape.index_head_dim * head];
        scores[key] += weights[row][head] *
                       std::max(std::inner_product(cell, cell + shape.index_head_dim, query, 0.0), 0.0);
      }
    }
    std::ranges::sort(keys, std::greater(), [&](int key) { return std::pair(scores[key], -key); });
    keys.resize(shape.index_top_k);
    std::ranges::sort(keys);
    for (int i = 0; i < shape.index_top_k; ++i, ++checked)
      EXPECT_EQ(selected[row * shape.index_top_k + i], cell_at(plain.batch, row, keys[i]));
  }
  EXPECT_EQ(checked, 16 * shape.index_top_k);
}

}  // namespace

FORERUN_CONFORMANCE_TEST(MlaAttentionOp, MatchesThePlainFormula) {
  for (const MlaShape shape : {kSparse, MlaShape{.heads = 19, .kv_lora_rank = 512, .rope_dim = 64}}) {
    for (const int window : {0, shape.index_top_k > 0 ? 0 : 19}) {
      EXPECT_LE(relative_error(MlaScene(backend(), shape).attend(window, window > 0),
                               MlaScene(*reference_, shape).attend(window, window > 0)),
                tolerance_of(backend().traits().activations));
    }
  }
}

TEST_P(MlaAttentionOpTest, MatchesThePlainFormulaWithEntries) {
  constexpr MlaShape kDense{.heads = 70, .kv_lora_rank = 448, .rope_dim = 64};
  for (const auto& [shape, log_ratio, are_compressed] :
       {std::tuple{kSparse, 2, true}, {kSparse, 2, false}, {kDense, 5, true}}) {
    const auto attend = [&](Backend& on) {
      MlaScene scene(on, shape);
      scene.group(log_ratio, are_compressed);
      return scene.attend(are_compressed ? 19 : 0, are_compressed);
    };
    EXPECT_LE(relative_error(attend(backend()), attend(*reference_)),
              2 * tolerance_of(backend().traits().activations))
        << log_ratio;
  }
}

// CUDA has another kernel for many rows and heads.
TEST_P(MlaAttentionOpTest, GivesAHeadTheSameBitsAmongManyHeads) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA has a second kernel";
  for (MlaShape shape : {kSparse, MlaShape{.heads = 3, .kv_lora_rank = 512, .rope_dim = 64}}) {
    for (const int window : {0, shape.index_top_k > 0 ? 0 : 150}) {
      shape.heads = 3;
      const Rows few = MlaScene(backend(), shape).attend(window, window > 0);
      shape.heads = 70;
      Rows many = MlaScene(backend(), shape).attend(window, window > 0);
      EXPECT_LE(relative_error(many, MlaScene(*reference_, shape).attend(window, window > 0)),
                2 * tolerance_of(DType::kBf16));  // the weights and the output are both rounded
      many.resize(few.size());
      EXPECT_EQ(many, few);
    }
  }
}

// CUDA splits longer lists of keys into more shares, and its kernel for many rows takes several rows of a
// prompt at once. Each chunk crosses a length at which the shares change.
TEST_P(MlaAttentionOpTest, GivesAPromptsRowsTheSameBitsTogetherAndAlone) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA has a second kernel";
  for (const auto& [heads, cached] : {std::pair{20, 0}, {5, 700}, {16, 7500}}) {
    const MlaShape shape{.heads = heads, .kv_lora_rank = 64, .rope_dim = 16};
    const int chunk = 70 * (64 / heads);
    MlaScene together(backend(), shape, cached, chunk);
    together.batch.prefill_rows = chunk;
    const Rows all = together.attend(0, true);
    EXPECT_LE(relative_error(all, MlaScene(*reference_, shape, cached, chunk).attend(0, true)),
              2 * tolerance_of(DType::kBf16));
    // A window beyond the context changes no list of keys, but keeps the rows apart. Up to 16 heads
    // then take the kernel for few rows.
    EXPECT_TRUE(MlaScene(backend(), shape, cached, chunk).attend(1 << 20, true) == all) << heads << " heads";
  }
}

// With kSparse's two indexer heads, hundreds of scores tie at exactly 0.
FORERUN_CONFORMANCE_TEST(IndexerTopKOp, EachRowOfATreeSelectsItsOwnBestKeys) {
  expect_the_keys_that_sorting_selects(backend(), *reference_, kSparse);
  if (GetParam() != "cuda" && GetParam() != "portable") return;  // all CPU back ends run the same code
  expect_the_keys_that_sorting_selects(
      backend(), *reference_,
      {.kv_lora_rank = 8, .rope_dim = 8, .index_heads = 64, .index_head_dim = 128, .index_top_k = 17});
  expect_the_keys_that_sorting_selects(
      backend(), *reference_,
      {.kv_lora_rank = 256, .index_heads = 4, .index_head_dim = 256, .index_top_k = 17});
}

TEST_P(MlaAttentionOpTest, ReportsTheLogarithmOfEachSoftmaxsSumWithTheSameBitsAmongManyHeads) {
  const auto log_sums = [](Backend& on, int heads) {
    MlaScene scene(on, {.heads = heads, .kv_lora_rank = 64, .rope_dim = 64});
    scene.attend(0, false);
    return download(on, scene.log_sums.first(3 * scene.batch.rows.size));
  };
  EXPECT_LE(relative_error({log_sums(backend(), 3)}, {log_sums(*reference_, 3)}), 1e-3F);
  EXPECT_EQ(log_sums(backend(), 70), log_sums(backend(), 3));
}

}  // namespace forerun
