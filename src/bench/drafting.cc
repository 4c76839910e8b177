#include "bench/drafting.h"

#include <algorithm>
#include <deque>
#include <map>
#include <span>

#include "base/fail.h"
#include "base/stopwatch.h"

#include "draft/scripted_drafter.h"
#include "engine/drafters.h"
#include "engine/generator.h"
#include "engine/loading.h"
#include "engine/sizing.h"

namespace forerun {
namespace {

constexpr int kSimulatedDrafts = 15;

struct Answer {
  std::vector<Token> tokens;
  std::vector<float> logprobs;

  bool operator==(const Answer&) const = default;
};

// Whether the last 32 tokens stand earlier in the answer too. Any drafter has an easy time with such a text.
bool loops(const std::vector<Token>& tokens) {
  constexpr int kRun = 32;
  return std::ssize(tokens) > kRun &&
         std::search(tokens.begin(), tokens.end(), tokens.end() - kRun, tokens.end()) < tokens.end() - kRun;
}

class Contender {
 public:
  Contender(std::string label, const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
            Drafter* drafter)
      : name(std::move(label)), generator_(model, limits, eos_tokens, drafter) {}

  void start(std::span<const BenchPrompt> prompts) {
    index_.clear();
    for (const BenchPrompt& prompt : prompts) {
      Job job = prompt.job;
      job.tree = tree;
      index_.emplace(generator_.add(std::move(job)), index_.size());
    }
    answers.assign(prompts.size(), {});
    tally = {.requests = static_cast<int>(prompts.size()), .runs = 1};
    started_ = false;
  }

  bool is_done() const { return generator_.scheduler().unfinished() == 0; }

  // The clock runs from the first token of any request, so it leaves out the first prompt.
  void step() {
    const Stopwatch watch;
    const StepReport report = generator_.step();
    (started_ ? tally.seconds : tally.first_token_seconds) += watch.seconds();
    ++steps;
    for (const Progress& progress : report.progress) {
      started_ = true;
      Answer& answer = answers[index_.at(progress.id)];
      if (!answer.tokens.empty()) {
        tally.tokens += static_cast<int>(progress.picks.size());
        tally.rounds += 1;
      }
      for (const Pick& pick : progress.picks) {
        answer.tokens.push_back(pick.token);
        answer.logprobs.push_back(pick.logprob);
      }
    }
  }

  void finish() {
    while (!is_done()) step();
  }

  std::string name;
  TreeShape tree;
  std::vector<Answer> answers;
  DraftingResult tally;
  int steps = 0;

 private:
  Generator generator_;
  std::map<JobId, std::size_t> index_;
  bool started_ = false;
};

// Round by round, the one that is furthest behind goes next, so all meet the same moods of a shared machine.
void race(std::vector<Contender*> racing) {
  while (std::erase_if(racing, [](const Contender* contender) { return contender->is_done(); }),
         !racing.empty())
    std::ranges::min(racing, {}, [](const Contender* contender) {
      return std::pair(contender->tally.tokens, contender->steps);
    })->step();
}

void add(DraftingResult& sum, const DraftingResult& part) {
  sum.requests += part.requests;
  sum.changed += part.changed;
  sum.tokens += part.tokens;
  sum.rounds += part.rounds;
  sum.seconds += part.seconds;
  sum.first_token_seconds += part.first_token_seconds;
  sum.runs += part.runs;
}

// Only as much cache as the prompts need, since each contender has its own.
Limits limits_for(const Model& model, const DraftModel* neural, const BenchOptions& options,
                  const std::vector<BenchPrompt>& prompts, const char* draft,
                  std::optional<int> draft_tokens) {
  EngineOptions engine = options.engine;
  engine.draft = draft;
  engine.draft_tokens = draft_tokens;
  engine.max_batch = engine.max_batch.value_or(1);
  engine.max_model_len = std::ranges::max(prompts, {}, [](const BenchPrompt& prompt) {
                           return prompt.job.max_length;
                         }).job.max_length;
  return choose_limits(model, neural, engine, notifier_of(engine));
}

// `results` has one entry for each contender in each category.
void add_totals(std::vector<DraftingResult>& results, std::size_t contenders) {
  const std::size_t count = results.size();
  for (std::size_t own = 0; own < contenders && count > contenders; ++own) {
    DraftingResult all{.category = "all", .drafter = results[own].drafter};
    for (std::size_t i = own; i < count; i += contenders) add(all, results[i]);
    results.push_back(all);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].tokens > 0) results[i].speedup = results[i - i % contenders].seconds / results[i].seconds;
  }
}

}  // namespace

std::vector<DraftingResult> compare_drafters(const Model& model, const DraftModel* neural,
                                             const BenchOptions& options,
                                             const std::vector<BenchPrompt>& prompts,
                                             const std::vector<Token>& eos_tokens) {
  if (prompts.empty()) return {};
  const std::optional<int> asked = options.engine.draft_tokens;
  if (asked == 0 && options.engine.draft != "none")
    fail("--draft-tokens is 0, which leaves nothing to compare; use --draft none");
  const Limits simulated =
      limits_for(model, nullptr, options, prompts, "lookup", asked.value_or(kSimulatedDrafts));
  std::vector<std::unique_ptr<Drafter>> drafters;
  ScriptedDrafter scripted(model.backend(),
                           {simulated.max_batch, simulated.max_length, model.config().vocabulary,
                            options.simulated_acceptance.value_or(0)});
  std::deque<Contender> contenders;
  contenders.emplace_back("none", model, limits_for(model, nullptr, options, prompts, "none", {}), eos_tokens,
                          nullptr);
  const auto enter = [&](const DraftModel* own, bool with_lookup, std::optional<int> drafts) -> Contender& {
    const Limits limits = limits_for(model, own, options, prompts, "auto", drafts);
    Drafter* drafter = drafters.emplace_back(make_drafter(model, own, with_lookup, limits)).get();
    return contenders.emplace_back(drafter_name(own, with_lookup), model, limits, eos_tokens, drafter);
  };
  if (options.engine.draft != "none" && !(options.brief && neural != nullptr)) enter(nullptr, true, asked);
  if (neural != nullptr && !options.brief) enter(neural, false, asked);
  if (neural != nullptr) enter(neural, true, asked);
  for (const int drafts : options.fixed_drafts)
    enter(neural, true, drafts).name = fmt::format("fixed {}", drafts);
  if (const TreeShape tree = static_tree(options.engine.tree, neural); tree.size > 0) {
    enter(neural, false, asked).name += " static";
    contenders.back().tree = tree;
  }
  std::vector<Contender*> unscripted;
  unscripted.reserve(contenders.size());
  for (Contender& contender : contenders) unscripted.push_back(&contender);
  if (options.simulated_acceptance)
    contenders.emplace_back("simulated", model, simulated, eos_tokens, &scripted);

  const bool queued = model.backend().traits().queued;
  for (auto contender = contenders.begin(); queued && contender != contenders.end(); ++contender) {
    // So that it does not capture its graphs on the clock.
    contender->start(std::span(prompts).first(std::min<std::size_t>(simulated.max_batch, prompts.size())));
    contender->finish();
  }

  // One at a time, the contenders take turns. A batch runs all prompts at once, continuously.
  const std::ptrdiff_t group = simulated.max_batch == 1 ? 1 : std::ssize(prompts);
  std::vector<DraftingResult> results;
  for (auto first = prompts.begin(); first != prompts.end(); first += group) {
    const auto last = first + group;
    const auto start =
        std::ranges::find(results, first->category, &DraftingResult::category) - results.begin();
    if (start == std::ssize(results)) {
      for (const Contender& contender : contenders) results.push_back({first->category, contender.name});
    }
    const std::vector<Answer>& plain = contenders[0].answers;

    for (Contender* contender : unscripted) contender->start({first, last});
    if (!queued) race(unscripted);  // else one's round in flight would run on another's clock
    for (Contender* contender : unscripted) contender->finish();
    if (options.skip_loops && group == 1 && loops(plain[0].tokens)) continue;
    if (options.simulated_acceptance) {
      for (int i = 0; i < std::ssize(plain); ++i)
        scripted.learn(first[i].job.tokens, first[i].job.sampling.seed, plain[i].tokens);
      contenders.back().start({first, last});
      contenders.back().finish();
    }
    for (std::size_t own = 0; own < contenders.size(); ++own) {
      for (std::size_t i = 0; i < plain.size(); ++i)
        contenders[own].tally.changed += contenders[own].answers[i] != plain[i] ? 1 : 0;
      add(results[start + own], contenders[own].tally);
    }
  }
  add_totals(results, contenders.size());
  return results;
}

}  // namespace forerun
