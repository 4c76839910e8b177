#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "backend/conformance.h"
#include "support/buffers.h"

namespace forerun {
namespace {

std::vector<ExpertChoice> choose(Backend& backend, const Routing& routing, const Rows& logits,
                                 const Floats& bias = {}) {
  Arena arena(backend);
  const auto count = static_cast<int>(logits.size());
  const DeviceTable<ExpertChoice> choices = arena.table<ExpertChoice>(count, routing.choices());
  backend.enqueue(RouterTopKOp{routing, bias.empty() ? nullptr : arena.copy_of(bias).data,
                               arena.span<Row>(count), upload_rows(backend, arena, DType::kF32, logits),
                               choices, arena.table<std::uint32_t>(count, routing.experts)});
  return download(backend, DeviceSpan<ExpertChoice>{choices.data, count * routing.choices()});
}

}  // namespace

using Router = OnEachBackend;

TEST_P(Router, TheBiasAffectsTheChoiceButNotTheWeights) {
  Floats logits{0.9F, 0.1F, 0.6F, 0.5F, 0.8F, 0.7F, 0.2F, 0.3F};
  for (float& score : logits) score = std::log(score / (1 - score));
  const Routing routing{8, 2, Scoring::kSigmoid, true, 2.5F, 4, 2, 2};
  const std::vector<ExpertChoice> choices =
      choose(backend(), routing, {logits}, {0, 0, 0, 0.35F, 0, 0, 0, 0});
  EXPECT_EQ(std::pair(choices[0].expert, choices[1].expert), std::pair(3, 4));
  EXPECT_NEAR(choices[0].weight, 0.961538, 1e-5);
  EXPECT_NEAR(choices[1].weight, 1.538462, 1e-5);
}

TEST_P(Router, ASharedExpertComesLastAndIsNotNormalised) {
  for (const auto& [shared, weight] : {std::pair{SharedExpert::kPlain, 1.0}, {SharedExpert::kGated, 0.75}}) {
    const std::vector<ExpertChoice> choices =
        choose(backend(), {.experts = 3, .top_k = 1, .normalizes = true, .scale = 2, .shared = shared},
               {{0, 1, -1, std::log(3.0F)}});
    EXPECT_EQ(std::pair(choices[0].expert, choices[1].expert), std::pair(1, 3));
    EXPECT_NEAR(choices[0].weight, 2, 1e-6);
    EXPECT_NEAR(choices[1].weight, weight, 1e-6);
  }
}

TEST_P(Router, AHashTableChoosesAndTheScoresOnlyWeigh) {
  Arena arena(backend());
  const Routing routing{.experts = 3,
                        .top_k = 2,
                        .scoring = Scoring::kSqrtSoftplus,
                        .normalizes = true,
                        .experts_by_token = arena.copy_of(std::vector{2, 0, 1, 1})};
  const std::vector<ExpertChoice> choices = choose(backend(), routing, {{81, 400, 36}});  // for token 0
  EXPECT_EQ(std::pair(choices[0].expert, choices[1].expert), std::pair(2, 0));
  EXPECT_NEAR(choices[0].weight, 0.4, 1e-6);
  EXPECT_NEAR(choices[1].weight, 0.6, 1e-6);
}

TEST_P(Router, AgreesWithSortingAndBreaksTiesByIndex) {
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
  EXPECT_EQ(choices.back().expert, 8);  // NaN logits still choose valid experts
}

TEST_P(Router, SortingByExpertPlacesEveryChoiceAndNoPadding) {
  Arena arena(backend());
  std::vector<ExpertChoice> given(900);
  for (int i = 0; i < 900; ++i) given[i].expert = i / 3 % 7 == 0 ? -1 : i * i % 290;
  const DeviceSpan<ExpertChoice> choices = arena.copy_of(given);
  const SortByExpertOp op{{choices.data, 3},
                          arena.span<std::uint32_t>(290),
                          arena.span<int>(291),
                          arena.span<int>(900),
                          arena.span<std::uint32_t>(1)};
  for (int repeat = 0; repeat < 2; ++repeat) backend().enqueue(op);
  const std::vector<int> starts = download(backend(), op.starts);
  std::vector<int> sources = download(backend(), op.sources);
  for (int i = 0; const ExpertChoice& choice : download(backend(), choices)) {
    const int row = i++ / 3;
    if (choice.expert < 0) continue;
    EXPECT_TRUE(choice.place >= starts[choice.expert] && choice.place < starts[choice.expert + 1]);
    EXPECT_EQ(std::exchange(sources[choice.place], -1), row);
  }
  EXPECT_EQ(sources, std::vector(900, -1));
  EXPECT_EQ(download(backend(), op.touched)[0], 2 * (std::set(starts.begin(), starts.end()).size() - 1));
}

FORERUN_TEST_ON(Router, fast_backends());

FORERUN_CONFORMANCE_TEST(MoeRouteOp, MatchesTheReferenceAndPermutesRowsForMoeCombine) {
  const auto grouped = [](int experts) {
    return Routing{.experts = experts,
                   .top_k = 3,
                   .scoring = Scoring::kSigmoid,
                   .groups = 4,
                   .kept_groups = 2,
                   .group_best = 2};
  };
  // CUDA has a fused kernel for up to 32 rows, specialised for up to 128, 256 and 512 experts.
  for (const auto& [count, routing] :
       {std::pair{1, grouped(128)},
        {9, grouped(40)},
        {32, grouped(128)},
        {32, grouped(256)},
        {33, grouped(40)},
        {150, grouped(256)},
        {141, {.experts = 128, .top_k = 10}},
        {7, {.experts = 32, .top_k = 8, .normalizes = true, .scale = 2.5F}},
        {3, {.experts = 5, .top_k = 1}},
        {1, {.experts = 256, .top_k = 8, .normalizes = true, .shared = SharedExpert::kGated}},
        {40, {.experts = 256, .top_k = 8, .scoring = Scoring::kSigmoid, .shared = SharedExpert::kPlain}},
        {5, {.experts = 64, .top_k = 4, .scoring = Scoring::kSigmoid, .normalizes = true}},
        {2, {.experts = 256, .top_k = 6, .scoring = Scoring::kSqrtSoftplus, .normalizes = true}},
        {11, {.experts = 512, .top_k = 10, .shared = SharedExpert::kGated}},
        {35, {.experts = 301, .top_k = 9}}}) {
    const int experts = routing.all_experts();
    const int top_k = routing.choices();
    SCOPED_TRACE(testing::Message() << count << " rows, " << experts << " experts");
    Arena arena(backend());
    std::vector<Row> rows(count);
    rows.back().run = count > 1 ? -1 : 0;
    const Rows logits = random_rows(1, count, experts, 4);
    const Rows in = random_rows(2, count, 2500);
    const Floats bias = routing.scoring != Scoring::kSoftmax ? random_floats(3, experts, 0.2F) : Floats();
    const DType type = backend().traits().activations;
    const DeviceTable<ExpertChoice> choices = arena.table<ExpertChoice>(count, top_k);
    const DeviceSpan<int> sources = arena.span<int>(top_k * count);
    const MoeRouteOp op{
        {routing, bias.empty() ? nullptr : arena.copy_of(bias).data, arena.copy_of(rows),
         upload_rows(backend(), arena, DType::kF32, logits), choices,
         arena.table<std::uint32_t>(count, experts)},
        {choices, arena.span<std::uint32_t>(experts), arena.span<int>(experts + 1), sources,
         arena.span<std::uint32_t>(1)},
        {upload_rows(backend(), arena, type, in), sources, arena.matrix(type, top_k * count, 2500)}};
    backend().enqueue(op);
    const std::vector<ExpertChoice> alone = choose(backend(), routing, logits, bias);
    const std::vector<ExpertChoice> plain = choose(*reference_, routing, logits, bias);
    const std::vector<int> starts = download(backend(), op.sort.starts);
    const Rows placed = download_rows(backend(), op.permute.out);
    EXPECT_EQ(starts.back(), top_k * std::max(count - 1, 1));
    for (int i = 0; const ExpertChoice& choice :
                    download(backend(), DeviceSpan<ExpertChoice>{choices.data, top_k * count})) {
      const ExpertChoice expected = alone[i];
      EXPECT_EQ(expected.expert, plain[i].expert);
      EXPECT_NEAR(expected.weight, plain[i].weight, 1e-6);
      const int row = i++ / top_k;
      ASSERT_EQ(choice.expert, rows[row].run < 0 ? -1 : expected.expert);
      if (choice.expert < 0) continue;
      EXPECT_EQ(choice.weight, expected.weight);
      ASSERT_TRUE(choice.place >= starts[choice.expert] && choice.place < starts[choice.expert + 1]);
      EXPECT_EQ(placed[choice.place], in[row]);
    }
    EXPECT_EQ(download(backend(), op.sort.touched)[0], std::set(starts.begin(), starts.end()).size() - 1);

    const Rows results = random_rows(4, top_k * count, 300);
    Rows expected = random_rows(5, count, 300);
    const Matrix out = upload_rows(backend(), arena, DType::kF32, expected);
    backend().enqueue(MoeCombineOp{choices, upload_rows(backend(), arena, DType::kF32, results), out});
    for (int i = 0; const ExpertChoice& choice :
                    download(backend(), DeviceSpan<ExpertChoice>{choices.data, top_k * count})) {
      for (int col = 0; col < 300 && choice.expert >= 0; ++col)
        expected[i / top_k][col] += choice.weight * results[choice.place][col];
      ++i;
    }
    EXPECT_EQ(download_rows(backend(), out), expected);
  }
}

FORERUN_CONFORMANCE_TEST(RoutedMatmulOp, GivesTheBitsOfRoutingAndThenTheMatmul) {
  constexpr int kCols = 70;
  for (const auto& [routing, inputs, precision] :
       {std::tuple{Routing{.experts = 5, .top_k = 2}, 600, Precision::kBf16},
        {{.experts = 140, .top_k = 9, .normalizes = true, .shared = SharedExpert::kGated},
         64,
         Precision::kBf16},
        {{.experts = 24, .top_k = 4, .scoring = Scoring::kSigmoid}, 512, Precision::kInt4}}) {
    const int experts = routing.all_experts();
    const Rows stored = random_rows(1, 2 * kCols + experts, inputs);
    const auto weight = backend().pack(
        {.outputs = 2 * kCols,
         .inputs = inputs,
         .gated = true,
         .bias = random_floats(2, 2 * kCols * experts),
         .read =
             [&](int first, int count, Bf16* out) {
               for (int row = first; row < first + count; ++row)
                 out =
                     std::ranges::transform(stored[row % (2 * kCols) + row / (2 * kCols)], out, to_bf16).out;
             },
         .precision = precision,
         .groups = experts});
    for (const int count : {1, 3, 4, 9}) {
      SCOPED_TRACE(testing::Message() << count << " rows, " << experts << " experts");
      Arena arena(backend());
      const DType type = backend().traits().activations;
      const int places = count * routing.choices();
      std::vector<Row> rows(count);
      if (count > 1) rows[1].run = -1;
      const auto make_op = [&] {
        const DeviceTable<ExpertChoice> choices = arena.table<ExpertChoice>(count, routing.choices());
        const SortByExpertOp sort{choices, arena.span<std::uint32_t>(experts), arena.span<int>(experts + 1),
                                  arena.span<int>(places), arena.span<std::uint32_t>(1)};
        const Matrix sorted = arena.matrix(type, places, inputs);
        return RoutedMatmulOp{
            {{routing, arena.copy_of(random_floats(3, experts, 0.01F)).data, arena.copy_of(rows),
              upload_rows(backend(), arena, DType::kF32, random_rows(4, count, experts, 4)), choices,
              arena.table<std::uint32_t>(count, experts)},
             sort,
             {upload_rows(backend(), arena, type, random_rows(5, count, inputs)), sort.sources, sorted}},
            {sorted, *weight, arena.matrix(type, places, kCols), Write::kStore, {sort.starts, true}}};
      };
      const auto results_of = [&](const RoutedMatmulOp& op) {
        const Rows out = download_rows(backend(), op.matmul.out);
        std::vector<std::tuple<int, float, Floats>> chosen;
        for (const ExpertChoice& own :
             download(backend(), DeviceSpan<ExpertChoice>{op.route.sort.choices.data, places})) {
          if (own.expert >= 0) chosen.emplace_back(own.expert, own.weight, out.at(own.place));
        }
        return std::tuple(chosen, download(backend(), op.route.sort.starts),
                          download(backend(), op.route.sort.touched));
      };
      const RoutedMatmulOp together = make_op();
      const RoutedMatmulOp apart = make_op();
      backend().enqueue(together);
      backend().enqueue(apart.route);
      backend().enqueue(apart.matmul);
      EXPECT_TRUE(results_of(together) == results_of(apart));
    }
  }
}

TEST(Moe, MoreRowsTouchMoreExperts) {
  for (const auto& [rows, touched] : {std::pair{1, 8.0}, {2, 15.75}, {4, 30.5}, {64, 222.4}})
    EXPECT_NEAR(touched_experts(256, 8, rows), touched, 0.05);
}

}  // namespace forerun
