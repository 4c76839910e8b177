#include "bench/drafting.h"

#include <algorithm>
#include <deque>
#include <span>

#include "base/fail.h"
#include "bench/variant.h"
#include "draft/scripted_drafter.h"
#include "load/drafters.h"
#include "load/loading.h"
#include "load/sizing.h"

namespace forerun {
namespace {

constexpr int kSimulatedDrafts = 15;

// Whether the last 32 tokens stand earlier in the answer too. Any drafter has an easy time with such a text.
bool loops(const std::vector<Token>& tokens) {
  constexpr int kRun = 32;
  return std::ssize(tokens) > kRun &&
         std::search(tokens.begin(), tokens.end(), tokens.end() - kRun, tokens.end()) < tokens.end() - kRun;
}

// Round by round, the one that is furthest behind goes next, so all meet the same moods of a shared machine.
void race(std::vector<BenchVariant*> racing) {
  while (std::erase_if(racing, [](const BenchVariant* variant) { return variant->is_done(); }),
         !racing.empty())
    std::ranges::min(racing, {}, [](const BenchVariant* variant) {
      return std::pair(variant->tally().tokens, variant->tally().steps);
    })->step();
}

void add(DraftingResult& sum, const DraftingResult& part) {
  sum.requests += part.requests;
  sum.changed += part.changed;
  sum.tokens += part.tokens;
  sum.rounds += part.rounds;
  sum.drafted += part.drafted;
  sum.steps += part.steps;
  sum.seconds += part.seconds;
  sum.first_token_seconds += part.first_token_seconds;
  sum.runs += part.runs;
  sum.parts.resize(std::max(sum.parts.size(), part.parts.size()));
  for (std::size_t i = 0; i < part.parts.size(); ++i)
    sum.parts[i] = {part.parts[i].name, sum.parts[i].seconds + part.parts[i].seconds};
}

// Only as much cache as the prompts need, since each contender has its own.
Limits limits_for(const Model& model, const DraftModel* neural, const BenchOptions& options,
                  const std::vector<BenchPrompt>& prompts, const char* draft,
                  std::optional<int> draft_tokens) {
  EngineOptions engine = options.engine;
  engine.draft = draft;
  engine.prefix_cache = false;  // prompts may be repeated
  engine.draft_tokens = draft_tokens;
  engine.max_batch = engine.max_batch.value_or(1);
  engine.max_model_len = std::ranges::max(prompts, {}, [](const BenchPrompt& prompt) {
                           return prompt.job.max_length;
                         }).job.max_length;
  return choose_limits(model, neural, engine, notifier_of(engine));
}

// `results` has one entry for each contender in each category.
void add_totals(std::vector<DraftingResult>& results, std::size_t variants) {
  const std::size_t count = results.size();
  for (std::size_t own = 0; own < variants && count > variants; ++own) {
    DraftingResult all{.category = "all", .drafter = results[own].drafter};
    for (std::size_t i = own; i < count; i += variants) add(all, results[i]);
    results.push_back(all);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].tokens > 0) results[i].speedup = results[i - i % variants].seconds / results[i].seconds;
  }
}

// Plain decoding comes first.
std::vector<BenchVariant::Entry> entries_for(const Model& model, const DraftModel* neural,
                                             const BenchOptions& options,
                                             const std::vector<BenchPrompt>& prompts) {
  const std::optional<int> asked = options.engine.draft_tokens;
  if (asked == 0 && options.engine.draft != "none")
    fail("--draft-tokens is 0, which leaves nothing to compare; use --draft none");
  std::vector<BenchVariant::Entry> entries;
  const auto enter = [&](const char* draft, const DraftModel* own, bool with_lookup,
                         std::optional<int> drafts) {
    entries.push_back(
        {drafter_name(own, with_lookup),
         [=, &model, &options, &prompts] { return limits_for(model, own, options, prompts, draft, drafts); },
         [=, &model](const Limits& limits) { return make_drafter(model, own, with_lookup, limits); }});
    return &entries.back();
  };
  enter("none", nullptr, false, {})->name = "none";
  const bool with_lookup = options.engine.with_lookup || neural == nullptr;
  const bool with_parts = neural != nullptr && with_lookup && !options.brief;
  if (with_parts) enter("auto", nullptr, true, asked);
  if (with_parts) enter("auto", neural, false, asked);
  if (options.engine.draft != "none") enter("auto", neural, with_lookup, asked);
  for (const int drafts : options.fixed_drafts)
    enter("auto", neural, with_lookup, drafts)->name = fmt::format("fixed {}", drafts);
  if (const TreeShape tree = static_tree(options.engine.tree, deepest_of(neural)); tree.size > 0) {
    enter("auto", neural, false, asked)->name += " static";
    entries.back().tree = tree;
  }
  return entries;
}

// It knows the answers.
BenchVariant::Entry simulated_entry(const Model& model, const BenchOptions& options, const Limits& limits,
                                    std::span<const BenchPrompt> prompts,
                                    const std::vector<Answer>& answers) {
  return {"simulated", [limits] { return limits; },
          [&, prompts](const Limits& own) {
            auto drafter = std::make_unique<ScriptedDrafter>(
                model.backend(),
                ScriptedDrafter::Options{own.max_batch, own.max_length, model.info().vocabulary,
                                         options.simulated_acceptance.value_or(0)});
            for (std::size_t i = 0; i < prompts.size(); ++i)
              drafter->learn(prompts[i].job.tokens, prompts[i].job.sampling.seed, answers[i].tokens);
            return drafter;
          }};
}

// On a queued back end they run one after the other, and a batch has all the memory.
void run_all(std::deque<BenchVariant>& variants, std::span<const BenchPrompt> prompts, bool runs_ahead) {
  std::vector<BenchVariant*> racing;
  for (BenchVariant& variant : variants) {
    variant.start(prompts);
    racing.push_back(&variant);
    if (runs_ahead) variant.finish();
    if (runs_ahead && prompts.size() > 1) variant.retire();
  }
  if (!runs_ahead) race(racing);
}

}  // namespace

std::vector<DraftingResult> compare_drafters(const Model& model, const DraftModel* neural,
                                             const BenchOptions& options,
                                             const std::vector<BenchPrompt>& prompts,
                                             const std::vector<Token>& eos_tokens) {
  if (prompts.empty()) return {};
  const std::unique_ptr<Meter> meter = options.profile ? model.backend().meter() : nullptr;
  if (options.profile && !meter) fail("--profile needs a GPU; on a CPU, use perf");
  const BenchVariant::Track track{model, eos_tokens, options.prompts_first || options.profile, meter.get()};
  std::deque<BenchVariant> variants;
  for (BenchVariant::Entry& entry : entries_for(model, neural, options, prompts))
    variants.emplace_back(track, std::move(entry));

  // One at a time, the contenders take turns. A batch runs all prompts at once, continuously.
  const std::size_t group = options.engine.max_batch.value_or(1) == 1 ? 1 : prompts.size();
  std::vector<DraftingResult> results;
  for (std::size_t first = 0; first < prompts.size(); first += group) {
    const auto part = std::span(prompts).subspan(first, group);
    run_all(variants, part, model.backend().traits().runs_ahead());
    const std::vector<Answer>& plain = variants[0].answers();
    auto own = static_cast<std::size_t>(
        std::ranges::find(results, part[0].category, &DraftingResult::category) - results.begin());
    const auto record = [&](const BenchVariant& variant) {
      if (own == results.size()) results.push_back({part[0].category, variant.name()});
      DraftingResult tally = variant.tally();
      for (std::size_t i = 0; i < plain.size(); ++i)
        tally.changed += variant.answers()[i] != plain[i] ? 1 : 0;
      add(results[own++], tally);
    };
    if (options.skip_loops && group == 1 && loops(plain[0].tokens)) continue;
    std::ranges::for_each(variants, record);
    if (!options.simulated_acceptance) continue;
    const Limits limits = limits_for(model, nullptr, options, prompts, "lookup",
                                     options.engine.draft_tokens.value_or(kSimulatedDrafts));
    BenchVariant simulated(track, simulated_entry(model, options, limits, part, plain));
    simulated.start(part);
    simulated.finish();
    record(simulated);
  }
  add_totals(results, variants.size() + (options.simulated_acceptance ? 1 : 0));
  return results;
}

}  // namespace forerun
