#include "bench/compare_drafters.h"

#include <algorithm>
#include <deque>
#include <span>

#include "base/fail.h"
#include "bench/variant.h"
#include "draft/scripted_drafter.h"
#include "load/drafter_setup.h"
#include "load/options.h"
#include "load/sizing.h"

namespace forerun {
namespace {

constexpr int kSimulatedDrafts = 15;

// Whether the last 32 tokens also occur earlier in the answer. Such a loop inflates acceptance.
bool loops(const std::vector<Token>& tokens) {
  constexpr int kRun = 32;
  return std::ssize(tokens) > kRun &&
         std::search(tokens.begin(), tokens.end(), tokens.end() - kRun, tokens.end()) < tokens.end() - kRun;
}

// Always steps the variant that is furthest behind, so that a shared machine's noise affects all alike.
void run_interleaved(std::deque<BenchVariant>& variants) {
  for (;;) {
    BenchVariant& next = *std::ranges::min_element(variants, {}, [](const BenchVariant& variant) {
      return std::tuple(variant.is_done(), variant.tally().tokens, variant.tally().steps);
    });
    if (next.is_done()) return;
    next.step();
  }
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

// Sizes the KV cache for just these prompts, since each variant has its own.
Limits limits_for(const Model& model, const DraftModel* neural, const BenchOptions& options,
                  const std::vector<BenchPrompt>& prompts, const char* draft,
                  std::optional<int> draft_tokens) {
  EngineOptions engine = options.engine;
  engine.draft = draft;
  engine.prefix_cache = false;  // prompts may be repeated
  engine.draft_tokens = draft_tokens;
  engine.max_batch = engine.max_batch.value_or(1);
  engine.max_model_len = std::ranges::max(prompts, {}, [](const BenchPrompt& prompt) {
                           return prompt.request.max_length;
                         }).request.max_length;
  return choose_limits(model, neural, engine, notifier_of(engine));
}

// Appends the category "all" and fills in the speedups. `results` has a row for each category and variant.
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

// The variants to compare. The first is plain decoding, the baseline.
std::vector<BenchVariant::Spec> variant_specs(const Model& model, const DraftModel* neural,
                                              const BenchOptions& options,
                                              const std::vector<BenchPrompt>& prompts) {
  const std::optional<int> asked = options.engine.draft_tokens;
  if (asked == 0 && options.engine.draft != "none")
    fail("--draft-tokens is 0, which leaves nothing to compare; use --draft none");
  std::vector<BenchVariant::Spec> specs;
  const auto add_spec = [&](const char* draft, const DraftModel* own, bool with_lookup,
                            std::optional<int> drafts) {
    specs.push_back(
        {drafter_name(own, with_lookup),
         [=, &model, &options, &prompts] { return limits_for(model, own, options, prompts, draft, drafts); },
         [=, &model](const Limits& limits) { return make_drafter(model, own, with_lookup, limits); }});
    return &specs.back();
  };
  add_spec("none", nullptr, false, {})->name = "none";
  const bool with_lookup = options.engine.with_lookup || neural == nullptr;
  const bool with_parts = neural != nullptr && with_lookup && !options.brief;
  if (with_parts) add_spec("auto", nullptr, true, asked);
  if (with_parts) add_spec("auto", neural, false, asked);
  if (options.engine.draft != "none") add_spec("auto", neural, with_lookup, asked);
  for (const int drafts : options.fixed_drafts)
    add_spec("auto", neural, with_lookup, drafts)->name = fmt::format("fixed {}", drafts);
  if (const TreeShape tree = static_tree(options.engine.tree, deepest_of(neural)); tree.size > 0) {
    add_spec("auto", neural, false, asked)->name += " static";
    specs.back().tree = tree;
  }
  return specs;
}

// For --simulate-acceptance: a drafter that knows the answers, and is right with a given probability.
BenchVariant::Spec simulated_spec(const Model& model, const BenchOptions& options, const Limits& limits,
                                  std::span<const BenchPrompt> prompts, const std::vector<Answer>& answers) {
  return {"simulated", [limits] { return limits; },
          [&, prompts](const Limits& own) {
            auto drafter = std::make_unique<ScriptedDrafter>(
                model.backend(),
                ScriptedDrafter::Options{own.max_batch, own.max_length, model.info().vocabulary,
                                         options.simulated_acceptance.value_or(0)});
            for (std::size_t i = 0; i < prompts.size(); ++i)
              drafter->learn(prompts[i].request.tokens, prompts[i].request.sampling.seed, answers[i].tokens);
            return drafter;
          }};
}

// On a GPU the variants run one after the other, and with a batch each frees its memory for the next.
void run_all(std::deque<BenchVariant>& variants, std::span<const BenchPrompt> prompts, bool runs_ahead) {
  for (BenchVariant& variant : variants) {
    variant.start(prompts);
    if (runs_ahead) variant.finish();
    if (runs_ahead && prompts.size() > 1) variant.free_memory();
  }
  if (!runs_ahead) run_interleaved(variants);
}

}  // namespace

std::vector<DraftingResult> compare_drafters(const Model& model, const DraftModel* neural,
                                             const BenchOptions& options,
                                             const std::vector<BenchPrompt>& prompts,
                                             const std::vector<Token>& eos_tokens) {
  if (prompts.empty()) return {};
  const std::unique_ptr<Meter> meter = options.profile ? model.backend().meter() : nullptr;
  if (options.profile && !meter) fail("--profile needs a GPU; on a CPU, use perf");
  const BenchVariant::Context context{model, eos_tokens, options.prompts_first || options.profile,
                                      meter.get()};
  std::deque<BenchVariant> variants;
  for (BenchVariant::Spec& spec : variant_specs(model, neural, options, prompts))
    variants.emplace_back(context, std::move(spec));

  // At batch 1, all variants run a prompt before the next. Larger batches get all prompts at once.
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
    BenchVariant simulated(context, simulated_spec(model, options, limits, part, plain));
    simulated.start(part);
    simulated.finish();
    record(simulated);
  }
  add_totals(results, variants.size() + (options.simulated_acceptance ? 1 : 0));
  return results;
}

}  // namespace forerun
