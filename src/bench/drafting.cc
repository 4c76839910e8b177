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

struct Contender {
  std::string name;
  Generator generator;
  TreeShape tree;

  Contender(std::string label, const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
            Drafter* drafter)
      : name(std::move(label)), generator(model, limits, eos_tokens, drafter) {}

  // The clock runs from the first token of any request, so it leaves out the first prompt.
  std::vector<Answer> run(std::span<const BenchPrompt> prompts, DraftingResult& result) {
    std::map<JobId, std::size_t> index;
    for (const BenchPrompt& prompt : prompts) {
      Job job = prompt.job;
      job.tree = tree;
      index.emplace(generator.add(std::move(job)), index.size());
    }
    std::vector<Answer> answers(prompts.size());
    std::optional<Stopwatch> watch;
    while (generator.scheduler().unfinished() > 0) {
      for (const Progress& progress : generator.step().progress) {
        if (!watch) watch.emplace();
        Answer& answer = answers[index.at(progress.id)];
        if (!answer.tokens.empty()) {
          result.tokens += static_cast<int>(progress.picks.size());
          result.rounds += 1;
        }
        for (const Pick& pick : progress.picks) {
          answer.tokens.push_back(pick.token);
          answer.logprobs.push_back(pick.logprob);
        }
      }
    }
    result.seconds += watch ? watch->seconds() : 0;
    result.requests += static_cast<int>(prompts.size());
    return answers;
  }
};

// Only as much cache as the prompts need, since each contender has its own.
Limits limits_for(const Model& model, const EagleModel* trained, const BenchOptions& options,
                  const std::vector<BenchPrompt>& prompts, const char* draft) {
  EngineOptions engine = options.engine;
  engine.draft = draft;
  engine.max_batch = engine.max_batch.value_or(1);
  engine.max_model_len = std::ranges::max(prompts, {}, [](const BenchPrompt& prompt) {
                           return prompt.job.max_length;
                         }).job.max_length;
  return choose_limits(model, trained, engine, notifier_of(engine));
}

// `results` has one entry for each contender in each category.
void add_totals(std::vector<DraftingResult>& results, std::size_t contenders) {
  const std::size_t count = results.size();
  for (std::size_t own = 0; own < contenders && count > contenders; ++own) {
    DraftingResult all{.category = "all", .drafter = results[own].drafter};
    for (std::size_t i = own; i < count; i += contenders) {
      all.requests += results[i].requests;
      all.changed += results[i].changed;
      all.tokens += results[i].tokens;
      all.rounds += results[i].rounds;
      all.seconds += results[i].seconds;
    }
    results.push_back(all);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].tokens > 0) results[i].speedup = results[i - i % contenders].seconds / results[i].seconds;
  }
}

}  // namespace

std::vector<DraftingResult> compare_drafters(const Model& model, const EagleModel* trained,
                                             const BenchOptions& options,
                                             const std::vector<BenchPrompt>& prompts,
                                             const std::vector<Token>& eos_tokens) {
  if (prompts.empty()) return {};
  const Limits drafting = limits_for(model, nullptr, options, prompts, "lookup");
  if (drafting.drafts.max_nodes == 1 && options.engine.draft != "none")
    fail("--draft-tokens is 0, which leaves nothing to compare; use --draft none");
  std::vector<std::unique_ptr<Drafter>> drafters;
  ScriptedDrafter scripted(model.backend(),
                           {drafting.max_batch, drafting.max_length, model.config().vocabulary,
                            options.simulated_acceptance.value_or(0)});
  std::deque<Contender> contenders;
  contenders.emplace_back("none", model, limits_for(model, nullptr, options, prompts, "none"), eos_tokens,
                          nullptr);
  const auto enter = [&](const EagleModel* neural, bool with_lookup) {
    const Limits limits = limits_for(model, neural, options, prompts, "auto");
    Drafter* drafter = drafters.emplace_back(make_drafter(model, neural, with_lookup, limits)).get();
    contenders.emplace_back(drafter_name(neural, with_lookup), model, limits, eos_tokens, drafter);
  };
  if (options.engine.draft != "none") enter(nullptr, true);
  if (trained != nullptr) enter(trained, false);
  if (trained != nullptr) enter(trained, true);
  if (const TreeShape tree = static_tree(options.engine.tree, trained); tree.size > 0) {
    enter(trained, false);
    contenders.back().name += " static";
    contenders.back().tree = tree;
  }
  if (options.simulated_acceptance)
    contenders.emplace_back("simulated", model, drafting, eos_tokens, &scripted);

  if (model.backend().traits().queued) {  // so that no contender captures its graphs on the clock
    DraftingResult unused;
    for (Contender& contender : contenders)
      contender.run(std::span(prompts).first(std::min<std::size_t>(drafting.max_batch, prompts.size())),
                    unused);
  }

  // One at a time, the contenders take turns. A batch runs all prompts at once, continuously.
  const std::ptrdiff_t group = drafting.max_batch == 1 ? 1 : std::ssize(prompts);
  std::vector<DraftingResult> results;
  for (auto first = prompts.begin(); first != prompts.end(); first += group) {
    const auto last = first + group;
    const auto start =
        std::ranges::find(results, first->category, &DraftingResult::category) - results.begin();
    if (start == std::ssize(results)) {
      for (const Contender& contender : contenders) results.push_back({first->category, contender.name});
    }
    const DraftingResult before = results[start];
    const std::vector<Answer> plain = contenders[0].run({first, last}, results[start]);
    if (options.skip_loops && group == 1 && loops(plain[0].tokens)) {
      results[start] = before;
      continue;
    }
    for (int i = 0; i < std::ssize(plain); ++i)
      scripted.learn(first[i].job.tokens, first[i].job.sampling.seed, plain[i].tokens);
    for (std::size_t own = 1; own < contenders.size(); ++own) {
      const std::vector<Answer> answers = contenders[own].run({first, last}, results[start + own]);
      for (std::size_t i = 0; i < plain.size(); ++i)
        results[start + own].changed += answers[i] != plain[i] ? 1 : 0;
    }
  }
  add_totals(results, contenders.size());
  return results;
}

}  // namespace forerun
