#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "support/backends.h"
#include "support/buffers.h"

namespace forerun {
namespace {

using Routed = OnEachBackend;

std::vector<ExpertChoice> choose(Backend& backend, const Routing& routing, const Rows& logits,
                                 const Floats& bias = {}) {
  Arena arena(backend);
  const auto count = static_cast<int>(logits.size());
  const DeviceTable<ExpertChoice> choices = arena.table<ExpertChoice>(count, routing.top_k);
  backend.enqueue(RouterTopKOp{routing, bias.empty() ? nullptr : arena.copy_of(bias).data,
                               arena.span<Row>(count), upload_rows(backend, arena, DType::kF32, logits),
                               choices, arena.table<std::uint32_t>(count, routing.experts)});
  return download(backend, DeviceSpan<ExpertChoice>{choices.data, count * routing.top_k});
}

TEST_P(Routed, TheBiasChoosesAndDoesNotWeigh) {
  Floats logits{0.9F, 0.1F, 0.6F, 0.5F, 0.8F, 0.7F, 0.2F, 0.3F};
  for (float& score : logits) score = std::log(score / (1 - score));
  const Routing routing{8, 2, true, true, 2.5F, 4, 2, 2};
  const std::vector<ExpertChoice> choices =
      choose(backend(), routing, {logits}, {0, 0, 0, 0.35F, 0, 0, 0, 0});
  EXPECT_EQ(std::pair(choices[0].expert, choices[1].expert), std::pair(3, 4));
  EXPECT_NEAR(choices[0].weight, 0.961538, 1e-5);
  EXPECT_NEAR(choices[1].weight, 1.538462, 1e-5);
}

TEST_P(Routed, AgreesWithSortingAndBreaksTiesByIndex) {
  Rows logits = random_rows(1, 5, 300, 4);
  logits[4].assign(300, NAN);
  const std::vector<ExpertChoice> choices = choose(backend(), {.experts = 300, .top_k = 9}, logits);
  for (int row = 0; row < 4; ++row) {
    std::vector<int> order(300);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(),
                      [&](int expert) { return std::pair(logits[row][expert], -expert); });
    double total = 0;
    for (const float logit : logits[row]) total += std::exp(logit);
    for (int i = 0; i < 9; ++i) {
      EXPECT_EQ(choices[9 * row + i].expert, order[i]);
      EXPECT_NEAR(choices[9 * row + i].weight, std::exp(logits[row][order[i]]) / total, 1e-6);
    }
  }
  EXPECT_EQ(choices.back().expert, 8);  // damaged weights still name experts that exist
}

TEST_P(Routed, GroupingPlacesEveryChoiceAndNoPadding) {
  Arena arena(backend());
  std::vector<ExpertChoice> given(900);
  for (int i = 0; i < 900; ++i) given[i].expert = i / 3 % 7 == 0 ? -1 : i * i % 290;
  const DeviceSpan<ExpertChoice> choices = arena.copy_of(given);
  const SortByExpertOp rule{{choices.data, 3},
                            arena.span<std::uint32_t>(290),
                            arena.span<int>(291),
                            arena.span<int>(900),
                            arena.span<std::uint32_t>(1)};
  for (int repeat = 0; repeat < 2; ++repeat) backend().enqueue(rule);
  const std::vector<int> starts = download(backend(), rule.starts);
  std::vector<int> sources = download(backend(), rule.sources);
  for (int i = 0; const ExpertChoice& choice : download(backend(), choices)) {
    const int row = i++ / 3;
    if (choice.expert < 0) continue;
    EXPECT_TRUE(choice.place >= starts[choice.expert] && choice.place < starts[choice.expert + 1]);
    EXPECT_EQ(std::exchange(sources[choice.place], -1), row);
  }
  EXPECT_EQ(sources, std::vector(900, -1));
  EXPECT_EQ(download(backend(), rule.touched)[0], 2 * (std::set(starts.begin(), starts.end()).size() - 1));
}

TEST_P(Routed, EveryChoiceFindsItsRowAmongItsExperts) {
  for (const auto& [count, experts] : {std::pair{1, 128}, {9, 40}, {32, 128}, {32, 256}, {33, 40}}) {
    const Routing routing{
        .experts = experts, .top_k = 3, .is_sigmoid = true, .groups = 4, .kept_groups = 2, .group_best = 2};
    Arena arena(backend());
    std::vector<Row> rows(count);
    rows.back().run = count > 1 ? -1 : 0;
    const Rows logits = random_rows(1, count, experts, 4);
    const Rows in = random_rows(2, count, 2500);
    const Floats bias = random_floats(3, experts, 0.2F);
    const DType type = backend().traits().activations;
    const DeviceTable<ExpertChoice> choices = arena.table<ExpertChoice>(count, 3);
    const DeviceSpan<int> sources = arena.span<int>(3 * count);
    const MoeRouteOp job{
        {routing, arena.copy_of(bias).data, arena.copy_of(rows),
         upload_rows(backend(), arena, DType::kF32, logits), choices,
         arena.table<std::uint32_t>(count, experts)},
        {choices, arena.span<std::uint32_t>(experts), arena.span<int>(experts + 1), sources,
         arena.span<std::uint32_t>(1)},
        {upload_rows(backend(), arena, type, in), sources, arena.matrix(type, 3 * count, 2500)}};
    backend().enqueue(job);
    const std::vector<ExpertChoice> alone = choose(backend(), routing, logits, bias);
    const std::vector<int> starts = download(backend(), job.group.starts);
    const Rows placed = download_rows(backend(), job.copy.out);
    EXPECT_EQ(starts.back(), 3 * std::max(count - 1, 1));
    for (int i = 0; const ExpertChoice& choice :
                    download(backend(), DeviceSpan<ExpertChoice>{choices.data, 3 * count})) {
      const ExpertChoice expected = alone[i];
      const int row = i++ / 3;
      ASSERT_EQ(choice.expert, rows[row].run < 0 ? -1 : expected.expert);
      if (choice.expert < 0) continue;
      EXPECT_EQ(choice.weight, expected.weight);
      ASSERT_TRUE(choice.place >= starts[choice.expert] && choice.place < starts[choice.expert + 1]);
      EXPECT_EQ(placed[choice.place], in[row]);
    }
    EXPECT_EQ(download(backend(), job.group.touched)[0], std::set(starts.begin(), starts.end()).size() - 1);

    const Rows results = random_rows(4, 3 * count, 300);
    Rows expected = random_rows(5, count, 300);
    const Matrix out = upload_rows(backend(), arena, DType::kF32, expected);
    backend().enqueue(MoeCombineOp{choices, upload_rows(backend(), arena, DType::kF32, results), out});
    for (int i = 0; const ExpertChoice& choice :
                    download(backend(), DeviceSpan<ExpertChoice>{choices.data, 3 * count})) {
      for (int col = 0; col < 300 && choice.expert >= 0; ++col)
        expected[i / 3][col] += choice.weight * results[choice.place][col];
      ++i;
    }
    EXPECT_EQ(download_rows(backend(), out), expected);
  }
}

struct Stack {
  static constexpr int kInputs = 300;

  Precision precision;
  bool gated;

  WeightSource source(int first_group, int groups) const {
    const int outputs = gated ? 134 : 70;
    const auto read = [=](int first, int count, Bf16* out) {
      for (int row = first; row < first + count; ++row)
        out =
            std::ranges::transform(random_floats(first_group * outputs + row, kInputs, 0.125F), out, to_bf16)
                .out;
    };
    return {outputs, kInputs,   gated,  {},
            read,    precision, groups, random_bytes(first_group * outputs, precision, kInputs)};
  }

  Rows multiply(Backend& backend, const WeightSource& weights, const Rows& in,
                const std::vector<int>& starts) const {
    Arena arena(backend);
    const Matrix out = arena.matrix(gated ? backend.traits().activations : DType::kF32,
                                    static_cast<int>(in.size()), weights.cols());
    const std::unique_ptr<Weight> packed = backend.pack(weights);
    backend.enqueue(MatmulOp{upload_rows(backend, arena, backend.traits().activations, in),
                             *packed,
                             out,
                             Write::kStore,
                             {starts.empty() ? DeviceSpan<int>{} : arena.copy_of(starts)}});
    return download_rows(backend, out);
  }
};

TEST_P(Routed, AGroupedMatmulMatchesThePlainOneAndGivesARowTheSameBitsInAnyCompany) {
  const int groups = GetParam() == "cuda" ? 140 : 37;  // a warp searches 128 at a time
  std::vector<int> starts(groups + 1);
  for (int group = 0; group < groups; ++group)
    starts[group + 1] = starts[group] + (group == 35 ? 140 : group % 5 == 1 ? group % 14 : 0);
  Rows values = random_rows(1, starts.back() + 3, Stack::kInputs);
  values[starts[35]].assign(Stack::kInputs, 0);
  for (const Stack stack : {Stack{Precision::kBf16, false},
                            {Precision::kBf16, true},
                            {Precision::kW8A8, false},
                            {Precision::kW8A8, true},
                            {Precision::kFp8, false},
                            {Precision::kFp8, true},
                            {Precision::kInt4, true}}) {
    if (stack.precision == Precision::kFp8 && !backend().traits().has_fp8) continue;
    const WeightSource all = stack.source(0, groups);
    // A CPU does not round its inputs to FP8.
    const Rows in = stack.precision == Precision::kFp8 && GetParam() != "cuda" ? on_fp8_grid(values) : values;
    const Rows together = stack.multiply(backend(), all, in, starts);
    const Rows expected = stack.multiply(*reference_, all, in, starts);
    EXPECT_LE(relative_error(together, expected),
              tolerance_of(stack.gated ? backend().traits().activations : DType::kF32, stack.precision) +
                  (stack.precision == Precision::kInt4 ? 0.02F : 0));  // the CPU rounds their inputs to bytes
    EXPECT_EQ(together.back(), Floats(all.cols()));
    const Floats& row = in[starts[36] - 1];
    EXPECT_EQ(expected[starts[36] - 1], stack.multiply(*reference_, stack.source(35, 1), {row}, {})[0]);
    EXPECT_EQ(together[starts[36] - 1], stack.multiply(backend(), all, Rows(groups, row), {})[35]);
  }
}

TEST_P(Routed, RowsBeyondTheRoomForRoundedInputsGetTheSameBits) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA has such a room";
  const Stack stack{Precision::kW8A8, false};
  const Rows in = random_rows(1, 40'000, Stack::kInputs);
  const Rows all = stack.multiply(backend(), stack.source(0, 3), in, {0, 100, 35'000, 40'000});
  for (const auto& [group, row] : {std::pair{0, 99}, {1, 32'767}, {1, 32'768}, {2, 39'999}})
    EXPECT_EQ(all[row], stack.multiply(backend(), stack.source(group, 1), {in[row]}, {})[0]);
}

FORERUN_TEST_ON(Routed, fast_backends());

TEST(Experts, MoreRowsTouchMore) {
  for (const auto& [rows, touched] : {std::pair{1, 8.0}, {2, 15.75}, {4, 30.5}, {64, 222.4}})
    EXPECT_NEAR(touched_experts(256, 8, rows), touched, 0.05);
}

}  // namespace
}  // namespace forerun
