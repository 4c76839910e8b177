#include <algorithm>
#include <numeric>
#include <random>

#include "support/backends.h"
#include "support/buffers.h"

namespace forerun {
namespace {

using ShardedKvOps = OnEachBackend;

TEST_P(ShardedKvOps, TheRanksKeepTheKeysThatSortingAllOfThemSelects) {
  constexpr int kZeroCell = -5;
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const int ranks = 2 + trial % 3;
    const int top_k = trial % 4 == 0 ? 300 : 1 + trial;
    Rows scores(ranks, Floats(top_k, -INFINITY));
    std::vector<std::tuple<float, int, int>> sorted;  // the negated score, the rank and the place
    for (int rank = 0; rank < ranks; ++rank) {
      for (int i = 0, keys = static_cast<int>(random() % (top_k + 1)); i < keys; ++i)
        sorted.emplace_back(-(scores[rank][i] = static_cast<float>(random() % 9) - 4), rank, i);  // many ties
    }
    std::ranges::sort(sorted);
    sorted.resize(std::min<std::size_t>(sorted.size(), top_k));
    std::vector<int> cells(top_k);
    std::iota(cells.begin(), cells.end(), 0);
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<int> expected;
      for (const auto& [score, owner, place] : sorted) {
        if (owner == rank) expected.push_back(place);
      }
      std::ranges::sort(expected);
      Arena arena(backend());
      const KeepBestOfAllRanksOp op{upload_rows(backend(), arena, DType::kF32, scores),
                                    {ranks, rank, kZeroCell},
                                    {arena.copy_of(cells).data, top_k},
                                    arena.table<int>(1, top_k),
                                    arena.span<int>(1)};
      backend().enqueue(op);
      ASSERT_EQ(download(backend(), op.counts)[0], std::ssize(expected));
      if (expected.empty()) expected = {kZeroCell};
      EXPECT_EQ(download(backend(), op.selected[0].first(static_cast<int>(expected.size()))), expected);
    }
  }
}

TEST_P(ShardedKvOps, ResultsAreWeightedByTheirSoftmaxsSums) {
  Arena arena(backend());
  const DType type = backend().traits().activations;
  const int stride = Partials::stride_for(2);
  const Matrix partials{arena.raw(sizeof(float) * 3 * stride), type, 3, 2, stride};
  const std::tuple<Floats, float, int> ranks[] = {
      {{4, 8}, 100, 1}, {{NAN, NAN}, NAN, 0}, {{8, -8}, 100 + std::log(3.0F), 5}};
  for (int rank = 0; const auto& [values, log_sum, keys] : ranks) {
    backend().enqueue(PackPartialsOp{{upload_rows(backend(), arena, type, {values}), 1, 2, true},
                                     arena.copy_of(std::vector{log_sum}).data,
                                     arena.copy_of(std::vector{keys}),
                                     {partials.from(rank++)}});
  }
  const Matrix out = arena.matrix(type, 1, 2);
  backend().enqueue(MergePartialsOp{{partials}, 3, {out, 1, 2, true}});
  EXPECT_LE(relative_error(download_rows(backend(), out), {{7, -4}}), tolerance_of(type));
}

FORERUN_TEST_ON(ShardedKvOps, (std::vector<std::string>{"reference", "cuda"}));

}  // namespace
}  // namespace forerun
