#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "support/backends.h"
#include "support/buffers.h"

namespace forerun {
namespace {

using Routed = OnEachBackend;

std::vector<Choice> choose(Backend& backend, const Routing& routing, const Rows& logits,
                           const Floats& bias = {}) {
  Arena arena(backend);
  const auto count = static_cast<int>(logits.size());
  const DeviceTable<Choice> choices = arena.table<Choice>(count, routing.chosen);
  backend.run_teams(
      ChooseExperts{routing, bias.empty() ? nullptr : arena.copy_of(bias).data, arena.span<Row>(count),
                    upload_rows(backend, arena, DType::kF32, logits), choices},
      count);
  return download(backend, DeviceSpan<Choice>{choices.data, count * routing.chosen});
}

TEST_P(Routed, TheBiasChoosesAndDoesNotWeigh) {
  Floats logits{0.9F, 0.1F, 0.6F, 0.5F, 0.8F, 0.7F, 0.2F, 0.3F};
  for (float& score : logits) score = std::log(score / (1 - score));
  const Routing routing{8, 2, true, true, 2.5F, 4, 2, 2};
  const std::vector<Choice> choices = choose(backend(), routing, {logits}, {0, 0, 0, 0.35F, 0, 0, 0, 0});
  EXPECT_EQ(std::pair(choices[0].expert, choices[1].expert), std::pair(3, 4));
  EXPECT_NEAR(choices[0].weight, 0.961538, 1e-5);
  EXPECT_NEAR(choices[1].weight, 1.538462, 1e-5);
}

TEST_P(Routed, AgreesWithSortingAndBreaksTiesByIndex) {
  Rows logits = random_rows(1, 5, 300, 4);
  logits[4].assign(300, NAN);
  const std::vector<Choice> choices = choose(backend(), {.experts = 300, .chosen = 9}, logits);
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
  std::vector<Choice> given(900);
  for (int i = 0; i < 900; ++i) given[i].expert = i / 3 % 7 == 0 ? -1 : i * i % 290;
  const DeviceSpan<Choice> choices = arena.copy_of(given);
  const GroupByExpert rule{{choices.data, 3},
                           arena.span<std::uint32_t>(290),
                           arena.span<int>(291),
                           arena.span<int>(900),
                           arena.span<std::uint32_t>(1)};
  for (int repeat = 0; repeat < 2; ++repeat) backend().run(rule, 900);
  const std::vector<int> starts = download(backend(), rule.starts);
  std::vector<int> sources = download(backend(), rule.sources);
  for (int i = 0; const Choice& choice : download(backend(), choices)) {
    const int row = i++ / 3;
    if (choice.expert < 0) continue;
    EXPECT_TRUE(choice.place >= starts[choice.expert] && choice.place < starts[choice.expert + 1]);
    EXPECT_EQ(std::exchange(sources[choice.place], -1), row);
  }
  EXPECT_EQ(sources, std::vector(900, -1));
  EXPECT_EQ(download(backend(), rule.touched)[0], 2 * (std::set(starts.begin(), starts.end()).size() - 1));
}

struct Stack {
  static constexpr int kGroups = 40;
  static constexpr int kInputs = 300;

  Precision precision;
  bool gated;

  // Whole numbers, so that they serve every precision.
  WeightSource source(int first_group, int groups) const {
    const int outputs = gated ? 134 : 70;
    const auto read = [=, *this](int first, int count, Bf16* out) {
      for (int row = first; row < first + count; ++row) {
        for (const float value : random_floats(first_group * outputs + row, kInputs, 128))
          *out++ = to_bf16(std::min(std::floor(value), 127.0F) / (precision == Precision::kW8A8 ? 1 : 1024));
      }
    };
    WeightSource result{outputs, kInputs, gated, {}, read, precision, groups};
    for (int row = 0; row < groups * outputs && precision == Precision::kW8A8; ++row)
      result.scales.push_back(1e-3F + 1e-5F * static_cast<float>((first_group * outputs + row) % 31));
    return result;
  }

  Rows multiply(Backend& backend, const WeightSource& weights, const Rows& in,
                const std::vector<int>& starts) const {
    Arena arena(backend);
    const Matrix out = arena.matrix(gated ? backend.traits().activations : DType::kF32,
                                    static_cast<int>(in.size()), weights.cols());
    const std::unique_ptr<Weight> packed = backend.pack(weights);
    backend.grouped_matmul(upload_rows(backend, arena, backend.traits().activations, in), *packed,
                           {starts.empty() ? DeviceSpan<int>{} : arena.copy_of(starts)}, out, Write::kStore);
    return download_rows(backend, out);
  }
};

TEST_P(Routed, AGroupedMatmulMatchesThePlainOneAndGivesARowTheSameBitsInAnyCompany) {
  std::vector<int> starts(Stack::kGroups + 1);
  for (int group = 0; group < Stack::kGroups; ++group)
    starts[group + 1] = starts[group] + (group == 35 ? 140 : group % 5 == 1 ? group / 3 : 0);
  Rows in = random_rows(1, starts.back() + 3, Stack::kInputs);
  in[starts[35]].assign(Stack::kInputs, 0);
  for (const Stack stack : {Stack{Precision::kBf16, false},
                            {Precision::kBf16, true},
                            {Precision::kW8A8, false},
                            {Precision::kW8A8, true}}) {
    if (stack.precision == Precision::kW8A8 && !backend().traits().has_w8a8) continue;
    const WeightSource all = stack.source(0, Stack::kGroups);
    const Rows together = stack.multiply(backend(), all, in, starts);
    const Rows expected = stack.multiply(*reference_, all, in, starts);
    EXPECT_LE(relative_error(together, expected),
              tolerance_of(stack.gated ? backend().traits().activations : DType::kF32));
    EXPECT_EQ(together.back(), Floats(all.cols()));
    const Floats& row = in[starts[36] - 1];
    EXPECT_EQ(expected[starts[36] - 1], stack.multiply(*reference_, stack.source(35, 1), {row}, {})[0]);
    EXPECT_EQ(together[starts[36] - 1], stack.multiply(backend(), all, Rows(Stack::kGroups, row), {})[35]);
  }
}

FORERUN_TEST_ON(Routed, fast_backends());

TEST(Experts, MoreRowsTouchMore) {
  for (const auto& [rows, touched] : {std::pair{1, 8.0}, {2, 15.75}, {4, 30.5}, {64, 222.4}})
    EXPECT_NEAR(touched_experts(256, 8, rows), touched, 0.05);
}

}  // namespace
}  // namespace forerun
