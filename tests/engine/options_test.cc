// Grammars, log-probabilities, min_tokens and predicted outputs, under speculation.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "draft/lookup_drafter.h"
#include "draft/scripted_drafter.h"
#include "engine/tiny_model.h"
#include "runtime/tokenized_request.h"
#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

constexpr int kLongest = 120;
constexpr Token kEnd = 100;

// Allows a third of the tokens, chosen by the sum of all so far. A state that is off by one token then shows.
class SumRule final : public Constraint {
 public:
  bool allows(Token token) const { return (std::reduce(said_.begin(), said_.end()) + token) % 3 == 1; }
  bool accept(Token token) override {
    if (!allows(token)) return false;
    said_.push_back(token + 1);
    return true;
  }
  void rollback() override { said_.pop_back(); }
  void fill_mask(std::span<std::uint32_t> mask) override {
    std::ranges::fill(mask, 0);
    for (Token token = 0; token < kTinyVocabulary; ++token)
      mask[token / 32] |= allows(token) ? 1U << token % 32 : 0;
  }
  bool is_closed() override { return false; }

 private:
  std::vector<Token> said_;
};

// A position's log-probability, and then the tokens and log-probabilities of its alternatives.
using Scores = std::vector<std::vector<float>>;

struct Heard {
  std::vector<Token> tokens;
  Scores scores;
  Scores prompt_scores;

  bool operator==(const Heard&) const = default;
};

std::vector<float> flatten(float logprob, const Score& score, int alternatives) {
  std::vector<float> numbers{logprob};
  for (const SampledToken& pick : std::span(score.alternatives, alternatives))
    numbers.insert(numbers.end(), {static_cast<float>(pick.token), pick.logprob});
  return numbers;
}

class Options : public OnEachBackend {
 protected:
  void add(int prompt_length, const SamplingParams& params, bool has_grammar = false) {
    requests_.push_back(make_tokenized_request(random_tokens(prompt_length, kEnd, random_), params,
                                               kTinyVocabulary, kLongest));
    have_grammars_.push_back(has_grammar);
  }

  std::vector<Heard> run(const Limits& limits, Drafter* drafter = nullptr) {
    if (!model_)
      model_ = std::make_unique<Model>(backend(), llama_decoder(tiny_config()), *make_random_tensors(1, true),
                                       Notify());
    EngineCore core(*model_, limits, {kEnd}, drafter);
    for (std::size_t i = 0; i < requests_.size(); ++i)
      core.add(requests_[i], have_grammars_[i] ? std::make_unique<SumRule>() : nullptr);
    std::vector<Heard> all(requests_.size());
    accepted_ = 0;
    while (core.unfinished() > 0) note(core.step(), all);
    preemptions_ = core.total(&Scheduler::preemptions);
    return all;
  }

  void note(const StepReport& report, std::vector<Heard>& all) {
    for (const ScoredChunk& chunk : report.scored) {
      all[chunk.id].prompt_scores.resize(chunk.position - 1);
      for (const Score& score : chunk.scores)
        all[chunk.id].prompt_scores.push_back(
            flatten(score.logprob, score, requests_[chunk.id].sampling.alternatives));
    }
    for (const Progress& progress : report.progress) {
      EXPECT_EQ(progress.failure, nullptr);
      accepted_ += static_cast<int>(progress.samples.size()) - 1;
      const int alternatives = requests_[progress.id].sampling.alternatives;
      for (std::size_t i = 0; i < progress.samples.size(); ++i) {
        all[progress.id].tokens.push_back(progress.samples[i].token);
        all[progress.id].scores.push_back(flatten(
            progress.samples[i].logprob, alternatives > 0 ? progress.scores[i] : Score{}, alternatives));
      }
    }
  }

  std::vector<Heard> run_plainly() { return run(roomy_limits(1, kLongest, kLongest, 1)); }

  // Runs with random trees, in which many drafts break the grammar, and once with too few KV blocks.
  void expect_the_same_with_drafts(const std::vector<Heard>& plain) {
    for (const int nodes : {2, 9, 64}) {
      Limits limits = roomy_limits(4, kLongest, 11, nodes);
      if (nodes == 9) limits.blocks = ceil_div(kLongest, kBlockTokens);
      ScriptedDrafter drafter(backend(), {limits.max_batch, kLongest, kTinyVocabulary, 0.8F, random_()});
      for (std::size_t i = 0; i < requests_.size(); ++i)
        drafter.learn(requests_[i].tokens, requests_[i].sampling.seed, plain[i].tokens);
      EXPECT_EQ(run(limits, &drafter), plain) << nodes;
      EXPECT_GT(accepted_, 25) << nodes;
      EXPECT_EQ(preemptions_ > 0, nodes == 9);
    }
  }

  std::unique_ptr<Model> model_;
  std::mt19937 random_{1};
  std::vector<TokenizedRequest> requests_;
  std::vector<bool> have_grammars_;
  int accepted_ = 0;
  int preemptions_ = 0;
};

TEST_P(Options, AGrammarHoldsAtEveryDraftAndChangesNoNeighbour) {
  add(5, {.max_tokens = 60, .temperature = 0, .ignore_eos = true}, true);
  add(20, {.max_tokens = 50, .seed = 1, .ignore_eos = true});
  add(31,
      {.max_tokens = 70,
       .seed = 2,
       .top_k = 5,
       .frequency_penalty = 0.5F,
       .ignore_eos = true,
       .top_logprobs = 3},
      true);
  add(1, {.max_tokens = 40, .seed = 3, .temperature = 50, .ignore_eos = true}, true);
  const std::vector<Heard> plain = run_plainly();
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    SumRule rule;
    EXPECT_EQ(std::ranges::all_of(plain[i].tokens, [&](Token token) { return rule.accept(token); }),
              have_grammars_[i]);
  }
  expect_the_same_with_drafts(plain);
}

TEST_P(Options, ScoringATextGivesWhatGeneratingItGave) {
  add(7, {.max_tokens = 50, .temperature = 0, .ignore_eos = true, .top_logprobs = 20});
  add(30, {.max_tokens = 60,
           .seed = 1,
           .top_p = 0.8F,
           .ignore_eos = true,
           .top_logprobs = 2,
           .prompt_logprobs = true});
  add(40, {.max_tokens = 40, .seed = 2, .ignore_eos = true, .prompt_logprobs = true});
  const std::vector<Heard> plain = run_plainly();
  for (std::size_t i = 0; i < plain[0].tokens.size(); ++i) {
    const std::vector<float>& numbers = plain[0].scores[i];
    EXPECT_EQ(numbers[1], plain[0].tokens[i]);
    EXPECT_EQ(numbers[2], numbers[0]);
    for (std::size_t j = 4; j < numbers.size(); j += 2) EXPECT_LE(numbers[j], numbers[j - 2]);
  }
  expect_the_same_with_drafts(plain);

  for (std::size_t i = 0; i < requests_.size(); ++i) {
    requests_[i].tokens.insert(requests_[i].tokens.end(), plain[i].tokens.begin(), plain[i].tokens.end());
    requests_[i].prompt_length = requests_[i].max_length++;
    requests_[i].scores_prompt = true;
  }
  const std::vector<Heard> scored = run(roomy_limits(3, kLongest, 13, 1));
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    const Scores& all = scored[i].prompt_scores;
    ASSERT_EQ(all.size(), requests_[i].tokens.size() - 1);
    EXPECT_EQ(Scores(all.end() - std::ssize(plain[i].scores), all.end()), plain[i].scores);
  }
}

TEST_P(Options, NoNeuralDrafterDisturbsAMaskOrAScore) {
  add(30, {.max_tokens = 40, .seed = 1, .ignore_eos = true, .top_logprobs = 2, .prompt_logprobs = true},
      true);
  add(45, {.max_tokens = 40, .seed = 2, .ignore_eos = true, .top_logprobs = 5, .prompt_logprobs = true});
  const std::vector<Heard> plain = run_plainly();
  for (const auto& neural : neural_drafters(*model_)) {
    Limits limits = roomy_limits(2, kLongest, 17, 12);
    limits.drafts.drafter = neural->profile();
    EXPECT_EQ(run(limits, neural->start(Arena(backend()), sizes_of(limits), true).get()), plain)
        << neural->name();
    EXPECT_GT(accepted_, 5) << neural->name();
  }
}

TEST_P(Options, TheAlternativesAreTheLikeliestTokens) {
  add(9, {.max_tokens = 1, .top_logprobs = 20});
  const std::vector<float> numbers = run_plainly()[0].scores[0];
  // A bias forces each token in turn, and does not change its log-probability.
  for (Token token = 0; token < kTinyVocabulary; ++token)
    requests_.push_back(make_tokenized_request(
        requests_[0].tokens, {.max_tokens = 1, .temperature = 0, .logit_bias = {{token, 100}}},
        kTinyVocabulary, kLongest));
  have_grammars_.resize(requests_.size());
  std::vector<Heard> forced = run(roomy_limits(32, kLongest, kLongest, 1));
  forced.erase(forced.begin());
  std::ranges::sort(forced, std::greater(), [](const Heard& heard) { return heard.scores[0][0]; });
  for (int i = 0; i < kMaxAlternatives; ++i) {
    EXPECT_EQ(numbers[1 + 2 * i], forced[i].tokens[0]);
    EXPECT_EQ(numbers[2 + 2 * i], forced[i].scores[0][0]);
  }
}

TEST_P(Options, MinTokensCountsTheDraftsBeforeAPosition) {
  for (const int least : {0, 1, 37, 55, 70})
    add(15, {.max_tokens = 80,
             .seed = least,
             .logit_bias = {{kEnd, 60}, {7, 50}},
             .min_tokens = least,
             .stop_token_ids = {7}});
  const std::vector<Heard> plain = run_plainly();
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    EXPECT_EQ(std::ssize(plain[i].tokens), requests_[i].sampling.min_length - 15 + 1);
    EXPECT_EQ(plain[i].tokens.back(), kEnd);
    EXPECT_EQ(std::ranges::count(plain[i].tokens, 7), 0);
  }
  expect_the_same_with_drafts(plain);
}

TEST_P(Options, LookupFollowsAPredictionAndFindsItAgainAfterAnEdit) {
  add(10, {.max_tokens = 100, .seed = 1, .temperature = 3, .ignore_eos = true});
  const std::vector<Heard> plain = run_plainly();
  LookupDrafter lookup(backend());
  const Limits limits = roomy_limits(1, kLongest, kLongest, 12);
  EXPECT_EQ(run(limits, &lookup), plain);
  EXPECT_LT(accepted_, 20);
  std::vector<Token>& prediction = requests_[0].prediction = plain[0].tokens;
  prediction.erase(prediction.begin() + 40, prediction.begin() + 45);
  EXPECT_EQ(run(limits, &lookup), plain);
  EXPECT_GT(accepted_, 70);
}

FORERUN_TEST_ON(Options, all_backends());

}  // namespace
}  // namespace forerun
