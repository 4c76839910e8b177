// Bit-exactness: a request's tokens and log-probabilities depend only on the model, the prompt and the seed.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "draft/lookup_drafter.h"
#include "draft/model_drafter.h"
#include "draft/scripted_drafter.h"
#include "draft/tree_choices.h"
#include "engine/tiny_model.h"
#include "runtime/tokenized_request.h"
#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

constexpr int kMaxLength = 200;

TokenizedRequest request_of(std::vector<Token> prompt, const SamplingParams& params) {
  return make_tokenized_request(std::move(prompt), params, kTinyVocabulary, kMaxLength);
}

// Greedy and seeded requests that cover every sampling option. The last runs into the end of the context.
std::vector<TokenizedRequest> varied_requests() {
  std::mt19937 random(1);
  const auto prompt = [&](int length) { return random_tokens(length, kTinyVocabulary, random); };
  return {
      request_of(prompt(1), {.max_tokens = 60, .temperature = 0}),
      request_of(prompt(8), {.max_tokens = 50, .seed = 1}),
      request_of(
          prompt(33),
          {.max_tokens = 40, .seed = 2, .temperature = 0.7F, .top_k = 20, .top_p = 0.9F, .min_p = 0.02F}),
      request_of(prompt(16), {.max_tokens = 45,
                              .temperature = 0,
                              .presence_penalty = 0.5F,
                              .frequency_penalty = 0.3F,
                              .repetition_penalty = 1.2F}),
      request_of(prompt(5), {.max_tokens = 1, .temperature = 0}),
      request_of(prompt(17),
                 {.max_tokens = 30, .seed = 3, .frequency_penalty = 1, .logit_bias = {{4, 6}, {9, -100}}}),
      request_of(prompt(150), {.seed = 4, .temperature = 0.2F})};
}

class Exactness : public OnEachBackend {
 protected:
  void SetUp() override {
    OnEachBackend::SetUp();
    if (IsSkipped()) return;
    model_ = std::make_unique<Model>(backend(), llama_decoder(tiny_config()), *make_random_tensors(1, true),
                                     Notify());
    plain_ = generate(*model_, roomy_limits(1, kMaxLength, kMaxLength, 1), requests_, nullptr).each;
  }

  Answers with_random_trees(const Model& model, const Limits& limits, float acceptance,
                            const std::vector<Token>& eos_tokens = {}) {
    ScriptedDrafter drafter(model.backend(),
                            {limits.max_batch, kMaxLength, kTinyVocabulary, acceptance, seed_++});
    for (std::size_t i = 0; i < requests_.size(); ++i)
      drafter.learn(requests_[i].tokens, requests_[i].sampling.seed, plain_[i].tokens);
    return generate(model, limits, requests_, &drafter, eos_tokens);
  }

  Answers with_neural(const DraftModel& neural, Limits limits) {
    limits.drafts.drafter = neural.profile();
    return generate(*model_, limits, requests_, neural.start(Arena(backend()), sizes_of(limits), true).get());
  }

  std::vector<TokenizedRequest> requests_ = varied_requests();
  std::unique_ptr<Model> model_;
  std::vector<Answer> plain_;
  std::uint64_t seed_ = 0;
};

TEST_P(Exactness, HoldsForRandomTreesBatchesChunksAndThreads) {
  for (std::size_t i = 0; i < requests_.size(); ++i)
    ASSERT_EQ(requests_[i].prompt_length + std::ssize(plain_[i].tokens), requests_[i].max_length);
  struct Case {
    int threads, batch, chunk, nodes;
    float acceptance;
  };
  int longest_run = 0;
  for (const auto& [threads, batch, chunk, nodes, acceptance] :
       {Case{1, 1, 1, 2, 0.6F}, Case{2, 3, 7, 8, 0.7F}, Case{3, 7, 64, 21, 0.85F}, Case{1, 2, 19, 64, 0.95F},
        Case{2, 7, 300, 64, 1}}) {
    const auto threaded = with_threads(threads);
    const Answers answers = with_random_trees(make_tiny_model(*threaded),
                                              roomy_limits(batch, kMaxLength, chunk, nodes), acceptance);
    EXPECT_EQ(answers.each, plain_) << nodes << " nodes";
    EXPECT_GT(answers.accepted, 60) << nodes << " nodes";
    EXPECT_EQ(answers.graphs > 0, backend().traits().runs_ahead());
    longest_run = std::max(longest_run, answers.longest_run);
  }
  EXPECT_GT(longest_run, 2 * kNearKeys);
}

TEST_P(Exactness, HoldsWithSmallerWeightsAndCaches) {
  requests_.resize(3);
  const std::vector<Answer> unrounded(plain_.begin(), plain_.begin() + 3);
  for (const ModelOptions& form : {ModelOptions{.int8_kv = true},
                                   ModelOptions{.precision = Precision::kInt8, .tables = Precision::kInt8},
                                   ModelOptions{.precision = Precision::kInt4, .int8_kv = true},
                                   ModelOptions{.precision = Precision::kFp8}}) {
    if (form.precision == Precision::kFp8 && !backend().traits().has_fp8) continue;
    const Model model = make_tiny_model(backend(), form);
    plain_ = generate(model, roomy_limits(1, kMaxLength, kMaxLength, 1), requests_, nullptr).each;
    EXPECT_NE(plain_, unrounded);
    const Answers answers = with_random_trees(model, roomy_limits(3, kMaxLength, 19, 21), 0.85F);
    EXPECT_EQ(answers.each, plain_);
    EXPECT_GT(answers.accepted, 60);
  }
}

TEST_P(Exactness, HoldsInABatchWithoutDraftsAndWithLookup) {
  EXPECT_EQ(generate(*model_, roomy_limits(5, kMaxLength, 13, 1), requests_, nullptr).each, plain_);
  LookupDrafter lookup(backend());
  const Answers answers = generate(*model_, roomy_limits(4, kMaxLength, 40, 12), requests_, &lookup);
  EXPECT_EQ(answers.each, plain_);
  EXPECT_GT(answers.accepted, 20);
}

TEST_P(Exactness, HoldsWithEveryNeuralDrafterAndAStaticTree) {
  requests_[1].tree = shape_from_choices({{0}, {1}, {0, 0}});
  for (const auto& neural : neural_drafters(*model_)) {
    const Answers answers = with_neural(*neural, roomy_limits(4, kMaxLength, 40, 12));
    EXPECT_EQ(answers.each, plain_) << neural->name();
    EXPECT_GT(answers.accepted, 20) << neural->name();
  }
}

TEST_P(Exactness, HoldsUnderTheControllerWhileBlocksAreShort) {
  requests_[2].tree = shape_from_choices({{0}, {1}, {0, 0}});
  requests_[3].max_nodes = 2;
  Limits limits = roomy_limits(5, kMaxLength, 40, kMaxNodes);
  limits.drafts.hints = {backend().traits().runs_ahead(), backend().traits().cheap_rows};
  limits.blocks = ceil_div(kMaxLength, kBlockTokens);
  for (const auto& neural : neural_drafters(*model_))
    EXPECT_EQ(with_neural(*neural, limits).each, plain_) << neural->name();
}

// The drafter has the target's weights, so a rejected draft means that its KV cache is out of date.
TEST_P(Exactness, ASmallerModelCatchesUpAfterRoundsWithoutIt) {
  const auto twin = make_model_drafter(*model_, model_->spec(), *make_random_tensors(1, true), {});
  Limits limits = roomy_limits(2, kMaxLength, 9, 4);
  limits.drafts.drafter = twin->profile();
  limits.drafts.drafter.usual_expand_chance = 0;
  const auto drafter = twin->start(Arena(backend()), sizes_of(limits), false);
  EngineCore core(*model_, limits, {}, drafter.get());
  for (const int i : {6, 2, 0}) {
    TokenizedRequest request = request_of(requests_[i].tokens, {.max_tokens = 45, .temperature = 0});
    request.tree = shape_from_choices({{0}, {0, 0}, {0, 0, 0}});
    core.add(request);
  }
  int whole = 0;
  for (int step = 0; core.unfinished() > 0; ++step) {
    core.limit_nodes(step % 17 < 12 ? 1 : 4);
    for (const Progress& progress : core.step().progress) {
      EXPECT_EQ(std::ssize(progress.samples), progress.drafts.verified + 1);
      whole += progress.drafts.verified == 3 ? 1 : 0;
    }
  }
  EXPECT_GT(whole, 12);
}

// A static tree is drafted however unlikely its nodes are, so its scores reveal the drafter's KV.
TEST_P(Exactness, RoundsWithoutDraftsLeaveADrafterAsPromptsDo) {
  for (const auto& neural : neural_drafters(*model_)) {
    const auto scores_after = [&](TokenizedRequest request, int plain_rounds) {
      Limits limits = roomy_limits(1, kMaxLength, 40, 4);
      limits.drafts.drafter = neural->profile();
      const auto drafter = neural->start(Arena(backend()), sizes_of(limits), false);
      EngineCore core(*model_, limits, {}, drafter.get());
      request.tree = shape_from_choices({{0}, {1}, {0, 0}});
      core.add(request);
      const RoundMemory& memory = core.runner().memory();
      for (int step = 0; step < 100; ++step) {
        core.limit_nodes(step < plain_rounds ? 1 : 4);
        core.step();
        const auto run = download(backend(), memory.lanes[0].batch.runs)[0];
        if (run.is_prefill || run.rows < 4) continue;
        const DraftTree tree = download(backend(), memory.lanes[0].trees)[0];
        return std::pair(download(backend(), memory.sequences.tokens[0].first(run.cached + 1)),
                         Floats(tree.score, tree.score + 4));
      }
      return std::pair(std::vector<Token>(), Floats());
    };
    const SamplingParams greedy{.max_tokens = 50, .temperature = 0};
    auto [text, scores] = scores_after(request_of({1, 2, 3}, greedy), 37);
    ASSERT_GT(text.size(), 37);
    text.pop_back();
    EXPECT_EQ(scores_after(request_of(text, greedy), 0).second, scores) << neural->name();
  }
}

TEST_P(Exactness, PostponedRowsAreSettledBeforeTheirBlocksChangeHands) {
  struct Postponer : Drafter {
    int waiting = 0;
    DraftWork propose(const Proposal& /*proposal*/) override { return {}; }
    bool can_postpone() const override { return true; }
    void postpone(const Observation& /*observation*/) override { ++waiting; }
    void settle() override { waiting = 0; }
  } drafter;
  EngineCore core(*model_, roomy_limits(2, kMaxLength, 40, 2), {}, &drafter);
  core.limit_nodes(1);
  const TokenizedRequest request = request_of({1, 2, 3}, {.max_tokens = 50, .temperature = 0});
  const RequestId first = core.add(request);
  core.add(request);
  for (int step = 0; step < 9; ++step) core.step();
  EXPECT_GT(drafter.waiting, 5);
  core.cancel(first);
  core.step();
  EXPECT_EQ(drafter.waiting, 0);
}

TEST_P(Exactness, HoldsThroughPreemption) {
  Limits limits = roomy_limits(6, kMaxLength, 32, 6);
  limits.blocks = ceil_div(kMaxLength, kBlockTokens);
  const Answers answers = with_random_trees(*model_, limits, 0.5F);
  EXPECT_EQ(answers.each, plain_);
  EXPECT_GT(answers.preemptions, 0);
  EXPECT_GT(answers.accepted, 50);
}

// Later requests repeat an earlier prompt, or continue from the middle of its answer.
TEST_P(Exactness, HoldsWhileBlocksAreSharedEvictedAndPreempted) {
  for (const auto& [i, known] : {std::pair{6, 0}, {6, 30}, {1, 41}, {2, 0}, {6, 10}, {0, 48}, {6, 0}}) {
    TokenizedRequest request = requests_[i];
    Answer rest = plain_[i];
    request.tokens.insert(request.tokens.end(), rest.tokens.begin(), rest.tokens.begin() + known);
    rest.tokens.erase(rest.tokens.begin(), rest.tokens.begin() + known);
    rest.logprobs.erase(rest.logprobs.begin(), rest.logprobs.begin() + known);
    requests_.push_back(request);
    plain_.push_back(rest);
  }
  for (const int blocks : {ceil_div(kMaxLength, kBlockTokens), 100}) {
    Limits limits = roomy_limits(4, kMaxLength, 40, 9);
    limits.idle_blocks = limits.blocks = blocks;
    const Answers answers = with_random_trees(*model_, limits, 0.7F);
    EXPECT_EQ(answers.each, plain_) << blocks;
    EXPECT_GT(answers.cached, 300) << blocks;
    EXPECT_EQ(answers.preemptions > 0, blocks < 100);
  }
}

TEST_P(Exactness, ADrafterGuessesAsWellFromSharedBlocks) {
  const TokenizedRequest request =
      request_of(requests_[6].tokens, {.max_tokens = 30, .seed = 5, .temperature = 1.5F});
  requests_ = {request, request, request};
  for (const auto& neural : neural_drafters(*model_)) {
    Limits limits = roomy_limits(1, kMaxLength, 64, 16);
    const Answers cold = with_neural(*neural, limits);
    limits.idle_blocks = limits.blocks;
    const Answers warm = with_neural(*neural, limits);
    EXPECT_EQ(warm.cached, 2 * 9 * kBlockTokens);
    EXPECT_EQ(warm.each, cold.each) << neural->name();
    EXPECT_EQ(warm.accepted, cold.accepted) << neural->name();
    EXPECT_GT(warm.accepted, 0) << neural->name();

    requests_[0].max_nodes = 1;  // drafts nothing, but its cached blocks must still get the drafter's KV
    EXPECT_EQ(3 * with_neural(*neural, limits).accepted, 2 * cold.accepted) << neural->name();
    requests_[0] = request;
    Limits plain = limits;
    plain.drafts = {};
    EXPECT_EQ(generate(*model_, plain, requests_, nullptr).cached, warm.cached);
  }
}

TEST_P(Exactness, AnEndTokenCutsAnAcceptedRun) {
  const Token eos = plain_[1].tokens[20];
  requests_[3].sampling.ignore_eos = true;
  const Answers answers = with_random_trees(*model_, roomy_limits(3, kMaxLength, 64, 48), 1, {eos});
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    Answer expected = plain_[i];
    if (const auto end = std::ranges::find(expected.tokens, eos); end != expected.tokens.end() && i != 3) {
      expected.tokens.erase(end + 1, expected.tokens.end());
      expected.logprobs.resize(expected.tokens.size());
      expected.finish = Finish::kStop;
    }
    EXPECT_EQ(answers.each[i], expected) << i;
  }
  EXPECT_GT(answers.accepted, 44);
}

TEST_P(Exactness, AnOutputGivenAsAPromptGoesOnTheSame) {
  TokenizedRequest request = requests_[1];
  request.tokens.insert(request.tokens.end(), plain_[1].tokens.begin(), plain_[1].tokens.end() - 1);
  const Answer last = generate(*model_, roomy_limits(1, kMaxLength, 64, 1), {request}, nullptr).each[0];
  EXPECT_EQ(last, (Answer{{plain_[1].tokens.back()}, {plain_[1].logprobs.back()}, Finish::kLength}));
}

FORERUN_TEST_ON(Exactness, all_backends());

using WholeModel = OnEachBackend;

Floats logits_after(Backend& backend, const std::vector<Token>& prompt) {
  const Model model = make_tiny_model(backend);
  EngineCore core(model, roomy_limits(1, kMaxLength, 64, 1), {}, nullptr);
  core.add(request_of(prompt, {.max_tokens = 1}));
  while (core.unfinished() > 0) core.step();
  return download_rows(backend, core.runner().memory().lanes[0].activations.logits.first(1))[0];
}

TEST_P(WholeModel, MatchesTheReference) {
  const std::vector<Token> prompt = varied_requests().back().tokens;
  const float tolerance = backend().traits().activations == DType::kBf16 ? 2e-2F : 1e-3F;
  EXPECT_LE(relative_error({logits_after(backend(), prompt)}, {logits_after(*reference_, prompt)}),
            tolerance);
}

// The token after an accepted draft comes from a tree's second row. Its distribution must still be the
// target's.
TEST_P(WholeModel, SamplesFromTheTargetsDistributionUnderSpeculation) {
  const std::vector<Token> prompt{3, 4, 5, 7, 7, 7, 7, 7};
  const std::vector<Token> allowed{7, 20, 30, 40};
  SamplingParams params{
      .max_tokens = 3, .temperature = 1.5F, .logit_bias = {{7, 53}, {20, 50}, {30, 50}, {40, 50}}};
  std::vector<TokenizedRequest> requests;
  for (params.seed = 0; *params.seed < 1200; ++*params.seed) requests.push_back(request_of(prompt, params));
  const Model model = make_tiny_model(backend());
  LookupDrafter lookup(backend());
  const Answers answers = generate(model, roomy_limits(100, 16, 512, 4), requests, &lookup);

  std::vector<double> counts(kTinyVocabulary);
  for (const Answer& answer : answers.each)
    counts[answer.tokens[2]] += answer.tokens[0] == 7 && answer.tokens[1] == 7 ? 1 : 0;
  const double draws = std::reduce(counts.begin(), counts.end());
  ASSERT_GT(draws, 200);
  ASSERT_GE(answers.accepted, draws);

  const Floats logits = logits_after(*reference_, {3, 4, 5, 7, 7, 7, 7, 7, 7, 7});
  const auto weight = [&](Token token) { return std::exp((logits[token] + params.logit_bias[token]) / 1.5); };
  const double total = std::transform_reduce(allowed.begin(), allowed.end(), 0.0, std::plus(), weight);
  double chi_square = 0;
  for (const Token token : allowed)
    chi_square +=
        std::pow(counts[token] - draws * weight(token) / total, 2) / (draws * weight(token) / total);
  EXPECT_LT(chi_square, 16.27);  // the 99.9th percentile for 3 degrees of freedom
}

FORERUN_TEST_ON(WholeModel, fast_backends());

}  // namespace
}  // namespace forerun
