#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/conformance.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

// The sampled tokens along each part's accepted path. Every row has the same logits.
std::vector<std::vector<SampledToken>> verify(Backend& backend, const std::vector<Part>& parts,
                                              const Floats& logits) {
  Stage stage(backend, static_cast<int>(parts.size()), 64);
  const Batch batch = stage.lay_out(parts, 1);
  const DeviceSpan<SampledToken> samples = stage.arena.span<SampledToken>(batch.logit_rows.size);
  const DeviceSpan<Outcome> outcomes = stage.arena.span<Outcome>(batch.runs.size);
  const Matrix matrix = upload_rows(backend, stage.arena, DType::kF32, Rows(samples.size, logits));
  backend.enqueue(SampleOp{stage.sequences, batch, stage.trees, matrix, samples,
                           stage.arena.raw(backend.sample_scratch_bytes(matrix.cols))});
  backend.enqueue(AcceptTokensOp{stage.sequences, batch.runs, stage.trees, samples, outcomes});
  std::vector<std::vector<SampledToken>> paths;
  for (const Outcome& outcome : download(backend, outcomes))
    paths.emplace_back(outcome.samples, outcome.samples + outcome.count);
  return paths;
}

// How often each token is sampled, over many seeds and positions.
std::vector<double> tally(Backend& backend, Sampling sampling, const Floats& logits, int draws) {
  std::vector<Part> parts;
  for (int i = 0; i < draws; ++i) {
    parts.push_back(decoding(std::vector<Token>(1 + i % 8)));
    sampling.seed = i / 8;
    parts.back().sampling = sampling;
  }
  std::vector<double> counts(logits.size());
  for (const auto& path : verify(backend, parts, logits)) counts[path[0].token] += 1;
  return counts;
}

}  // namespace

FORERUN_CONFORMANCE_TEST(SampleOp, AgreesWithSortingUnderEveryOption) {
  std::mt19937 random(1);
  const auto one_of = [&](std::initializer_list<float> values) {
    return values.begin()[random() % values.size()];
  };
  int accepted = 0;
  for (const auto& [vocabulary, spread] :
       {std::pair{1, 1.0F}, {7, 2.0F}, {1001, 6.0F}, {5003, 0.01F}, {20'000, 40.0F}}) {
    const Floats logits = random_floats(vocabulary, vocabulary, spread);  // bf16 values, so with many ties
    std::vector<Part> parts;
    for (int i = 0; i < 24; ++i) {
      const int common = std::min(vocabulary, 3);  // tokens that are drafted, favoured and so often accepted
      Part& part = parts.emplace_back(decoding(random_tokens(20, std::min(vocabulary, 9), random)));
      grow_randomly(part.tree, 6, common, random);
      part.prompt_length = 17;
      part.sampling = {.seed = random(),
                       .temperature = one_of({0, 0.3F, 1, 4}),
                       .top_k = static_cast<int>(one_of({0, 0, 1, 5, 700, 1e6F})),
                       .top_p = one_of({1, 1, 0, 0.31F, 0.93F}),
                       .min_p = one_of({0, 0, 0.1F}),
                       .presence_penalty = one_of({0, 0.7F}),
                       .frequency_penalty = one_of({0, 0.4F, -0.2F}),
                       .repetition_penalty = one_of({1, 1.1F})};
      for (Token token = 0; token < common && i % 2 == 0; ++token)
        part.biases.push_back({token, 1.5F * spread + 9});
    }
    const auto expected = verify(*reference_, parts, logits);
    const auto actual = verify(backend(), parts, logits);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      ASSERT_EQ(actual[i].size(), expected[i].size()) << vocabulary << ' ' << i;
      accepted += static_cast<int>(actual[i].size()) - 1;
      for (std::size_t j = 0; j < actual[i].size(); ++j) {
        EXPECT_EQ(actual[i][j].token, expected[i][j].token) << vocabulary << ' ' << i;
        EXPECT_NEAR(actual[i][j].logprob, expected[i][j].logprob, 3e-5);
      }
    }
  }
  EXPECT_GT(accepted, 40);
}

// With a large vocabulary, a GPU gives each row a cluster of blocks, whose size depends on the batch size.
TEST_P(SampleOpTest, ARowGetsTheSameBitsInAnyBatch) {
  const Floats logits = random_floats(3, 130'003, 9);
  for (const Sampling sampling :
       {Sampling{}, Sampling{.seed = 4, .temperature = 2, .top_p = 0.9F, .repetition_penalty = 1.2F},
        Sampling{.seed = 5, .temperature = 1, .top_k = 50, .top_p = 0.9F}}) {
    Part part = decoding({5, 99'999});
    part.sampling = sampling;
    const SampledToken expected = verify(*reference_, {part}, logits)[0][0];
    const SampledToken alone = verify(backend(), {part}, logits)[0][0];
    EXPECT_EQ(alone.token, expected.token);
    EXPECT_NEAR(alone.logprob, expected.logprob, 3e-5);
    for (const int rows : backend().traits().runs_ahead() ? std::vector{12, 24, 40} : std::vector{3}) {
      const SampledToken together = verify(backend(), std::vector(rows, part), logits).back()[0];
      EXPECT_EQ(together.token, alone.token);
      EXPECT_EQ(together.logprob, alone.logprob);
    }
  }
}

// In the last case, the likely tokens share so few of top_k_bound()'s parts that TopKCandidates overflows.
TEST_P(SampleOpTest, ASmallTopKAgreesWithSortingWhereverItsTokensLie) {
  const bool has_clusters = backend().traits().runs_ahead();
  const int size = has_clusters ? 130'003 : 30'003;
  for (const auto& [period, likely] :
       {std::pair{1, 1}, {size, 3000}, {size, 9}, {has_clusters ? 4096 : 1024, 40}}) {
    Floats logits = random_floats(period + likely, size, 9);
    for (int token = 0; token < size; ++token) logits[token] -= token % period < likely ? 0 : 99;
    for (const int rows : has_clusters ? std::vector{6, 12, 40} : std::vector{6}) {
      std::vector<Part> parts(rows, decoding({0}));
      for (int i = 0; i < rows; ++i) {
        parts[i].sampling = {.seed = static_cast<std::uint64_t>(i),
                             .temperature = 1,
                             .top_k = std::array{2, 50, 128}[i % 3],
                             .top_p = i % 2 == 0 ? 1 : 0.77F};
      }
      const auto expected = verify(*reference_, parts, logits);
      const auto actual = verify(backend(), parts, logits);
      for (int i = 0; i < rows; ++i)
        EXPECT_EQ(actual[i][0].token, expected[i][0].token) << period << ' ' << likely << ' ' << i;
    }
  }
}

TEST_P(SampleOpTest, FollowsTheFilteredDistribution) {
  const Floats logits{2.0F, 1.6F, 1.1F, 0.9F, 0.3F, 0.0F, -0.4F, -1.0F};
  struct Case {
    Sampling sampling;
    int kept;
    double limit;  // chi-square's 99.9th percentile for kept - 1 degrees of freedom
  };
  for (const auto& [sampling, kept, limit] :
       {Case{{.temperature = 1}, 8, 24.32}, Case{{.temperature = 0.6F, .top_k = 5}, 5, 18.47},
        Case{{.temperature = 1, .top_p = 0.8F}, 4, 16.27}, Case{{.temperature = 2, .min_p = 0.35F}, 6, 20.52},
        Case{{.temperature = 1, .top_k = 3, .top_p = 0.7F}, 2, 10.83}}) {
    const int draws = 2000;
    const std::vector<double> counts = tally(backend(), sampling, logits, draws);
    std::vector<double> weights(kept);
    for (int token = 0; token < kept; ++token)
      weights[token] = std::exp(logits[token] / sampling.temperature);
    double chi_square = 0;
    for (int token = 0; token < kept; ++token) {
      const double expected = draws * weights[token] / std::reduce(weights.begin(), weights.end());
      chi_square += std::pow(counts[token] - expected, 2) / expected;
    }
    EXPECT_LT(chi_square, limit) << kept;
    EXPECT_EQ(std::reduce(counts.begin() + kept, counts.end()), 0) << kept;
  }
}

// The target's distribution is (0.5, 0.3, 0.2) and the drafter's (0.3, 0.3, 0.4). Without shared Gumbel
// noise, their draws would agree only 32% of the time.
TEST_P(SampleOpTest, AgreesWithADrafterThatSharesItsNoise) {
  constexpr int kDraws = 2000;
  std::vector<Part> parts(kDraws, decoding({0, 0}));
  for (int i = 0; i < kDraws; ++i)
    parts[i].sampling = {.seed = static_cast<std::uint64_t>(i), .temperature = 1};
  const auto samples = verify(backend(), parts, {std::log(0.5F), std::log(0.3F), std::log(0.2F)});
  Stage stage(backend(), kDraws, 16);
  const Batch batch = stage.lay_out(parts);
  const Rows logits(kDraws, {std::log(0.3F), std::log(0.3F), std::log(0.4F)});
  const DeviceSpan<DraftToken> best_two = stage.arena.span<DraftToken>(2 * kDraws);
  backend().enqueue(DraftTopKOp{stage.sequences,
                                batch,
                                upload_rows(backend(), stage.arena, DType::kF32, logits),
                                stage.arena.copy_of(std::vector<Token>{0, 1, 2}),
                                {best_two.data, 2},
                                1});
  const std::vector<DraftToken> guesses = download(backend(), best_two);
  std::array<double, 2> right{};
  for (int i = 0; i < 2 * kDraws; ++i)
    right[i % 2] += guesses[i].token == samples[i / 2][0].token ? 1.0 / kDraws : 0;
  EXPECT_NEAR(right[0], 0.75, 0.03);
  EXPECT_NEAR(right[0] + right[1], 0.96, 0.015);
}

TEST_P(SampleOpTest, BreaksTiesByIdEvenAmongThousands) {
  const Floats flat(3000, -1.5F);
  EXPECT_EQ(tally(backend(), {}, flat, 8)[0], 8);
  for (const Sampling sampling :
       {Sampling{.temperature = 1, .top_k = 3}, Sampling{.temperature = 1, .top_p = 2.5F / 3000}}) {
    const std::vector<double> counts = tally(backend(), sampling, flat, 48);
    EXPECT_EQ(counts[0] + counts[1] + counts[2], 48);
    EXPECT_GT(counts[2], 0);
  }
}

TEST_P(SampleOpTest, StaysInTheVocabularyAtExtremes) {
  const Floats logits{-3, 5, 4.9F, -1e30F};
  EXPECT_EQ(tally(backend(), {.temperature = 1e-42F}, logits, 16)[1], 16);
  EXPECT_EQ(tally(backend(), {.temperature = 1e30F, .top_k = 1}, logits, 16)[1], 16);
  Part part = decoding({0});
  part.sampling = {.temperature = 1, .top_k = 2, .top_p = 0.5F};
  const SampledToken sample = verify(backend(), {part}, Floats(100, NAN))[0][0];
  EXPECT_TRUE(sample.token >= 0 && sample.token < 100);
  EXPECT_TRUE(std::isnan(sample.logprob));
}

}  // namespace forerun
