#include "runtime/engine_core.h"

#include <algorithm>
#include <utility>

namespace forerun {

EngineCore::EngineCore(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
                       Drafter* drafter, const KvFolder* folder)
    : replicas_(model, limits, eos_tokens, drafter, folder),
      lookahead_(model.backend().traits().runs_ahead() ? 1 : 0),
      has_stages_(model.stages() > 1) {
  DiskProbe is_on_disk;
  if (folder != nullptr) is_on_disk = std::bind_front(&KvFolder::has, folder);
  for (int replica = 0; replica < replicas(); ++replica) {
    auto controller =
        limits.drafts.hints ? std::make_unique<Controller>(limits, *limits.drafts.hints) : nullptr;
    Scheduler scheduler(limits, controller.get(),
                        {model.info().expiring_window(), model.info().recurrent_layers > 0}, is_on_disk);
    planners_.push_back({std::move(controller), std::move(scheduler)});
  }
}

EngineCore::~EngineCore() {
  try {
    StepReport unread;
    while (replicas_.disk() != nullptr && unread.disk_error.empty()) {
      transfer_between_rounds();
      if (!has_disk_work()) break;
      collect_disk_jobs(true, unread);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failed device only costs the cache
  }
}

void EngineCore::add(RequestId id, TokenizedRequest request, std::unique_ptr<Constraint> constraint) {
  request.sampling.is_masked = constraint != nullptr;
  const auto idlest =
      std::ranges::min_element(planners_, {}, [](const Planner& own) { return own.scheduler.unfinished(); });
  if (constraint) grammars_.try_emplace(id, std::move(constraint), request.max_nodes);
  idlest->scheduler.add(id, std::move(request));
}

void EngineCore::cancel(RequestId id) {
  for (Planner& planner : planners_) planner.scheduler.cancel(id);
  grammars_.erase(id);
}

void EngineCore::limit_nodes(int nodes) {
  for (Planner& planner : planners_) planner.scheduler.limit_nodes(nodes);
}

int EngineCore::total(int (Scheduler::*count)() const) const {
  int sum = 0;
  for (const Planner& planner : planners_) sum += (planner.scheduler.*count)();
  return sum;
}

bool EngineCore::has_disk_work() {
  return replicas_.disk() != nullptr && (replicas_.disk()->is_busy() || planners_[0].scheduler.has_unsaved());
}

StepReport EngineCore::step() {
  StepReport report;
  collect_disk_jobs(false, report);
  const bool has_run = has_stages_ ? run_stages(report) : run_rounds(report);
  // The copies use the time in which the device would be idle. A waiting request may also need its files
  // loaded.
  if (!has_run || unfinished() == 0) transfer_between_rounds();
  if (!has_run && unfinished() > 0) collect_disk_jobs(true, report);
  return report;
}

// A snapshot can spill only one plan after it is saved, so this plans again after a save.
void EngineCore::transfer_between_rounds() {
  for (int replica = 0; replica < replicas(); ++replica) {
    for (bool has_saved = true; has_saved;) {
      const StepPlan plan = planners_[replica].scheduler.plan_transfers();
      has_saved = !plan.saves.empty();
      if (plan.has_work()) replicas_.run_between_rounds(replica, plan);
    }
  }
}

void EngineCore::collect_disk_jobs(bool waits, StepReport& report) {
  if (replicas_.disk() == nullptr) return;
  const auto [jobs, error] = replicas_.disk()->take_results(waits);
  for (const DiskJob& job : jobs) planners_[0].scheduler.finish(job);
  if (!error.empty()) report.disk_error = error;
}

// Returns nothing if no request can run until the rounds in flight are collected.
std::optional<EngineCore::Plans> EngineCore::start_round(StepReport& report) {
  Plans plans;
  for (Planner& planner : planners_) {
    plans.push_back(planner.scheduler.plan());
    for (const Admission& admission : plans.back().admissions)
      report.admitted.push_back({admission.id, admission.cached});
  }
  for (int replica = 0; replica < replicas(); ++replica) {
    if (plans[replica].seqs.empty() && plans[replica].has_work())
      replicas_.run_between_rounds(replica, std::exchange(plans[replica], {}));
  }
  if (std::ranges::all_of(plans, [](const StepPlan& plan) { return plan.seqs.empty(); })) return std::nullopt;
  replicas_.start(plans, [&](std::span<DraftTree> trees) {
    for (int seq = 0; seq < std::ssize(trees); ++seq) {
      if (GrammarState* grammar = grammar_of(0, plans[0], seq)) grammar->prune(trees[seq]);
    }
  });
  return plans;
}

void EngineCore::finish_round(const Plans& plans) {
  for (int replica = 0; replica < replicas(); ++replica) {
    if (plans[replica].has_masks) mask(replica, plans[replica]);
  }
  replicas_.finish(plans);
}

// This and run_stages() return whether they have collected a round.
bool EngineCore::run_rounds(StepReport& report) {
  // Enqueue the next round before collecting the one in flight, so the device never waits for the host.
  while (in_flight_.size() <= lookahead_) {
    std::optional<Plans> plans = start_round(report);
    if (!plans) break;
    // Grammar masks depend on the tokens that the previous round accepted, so collect that round first.
    const bool has_collected = !in_flight_.empty() && std::ranges::any_of(*plans, &StepPlan::has_masks);
    if (has_collected) collect_oldest(report);
    finish_round(*plans);
    in_flight_.push_back(*std::move(plans));
    if (has_collected) return true;
  }
  if (in_flight_.empty()) return false;
  collect_oldest(report);
  return true;
}

bool EngineCore::run_stages(StepReport& report) {
  do {
    // No round starts after one with images, since its plan could overwrite their embeddings.
    const bool must_wait = !in_flight_.empty() && !in_flight_.back()[0].images.runs.empty();
    if (std::optional<Plans> plans = must_wait ? std::nullopt : start_round(report))
      in_flight_.push_back(*std::move(plans));
    if (in_flight_.empty()) return false;
    replicas_.advance();
  } while (!runner().is_ready());
  finish_round(in_flight_.front());
  collect_oldest(report);
  return true;
}

GrammarState* EngineCore::grammar_of(int replica, const StepPlan& plan, int seq) {
  const auto found = grammars_.find(planners_[replica].scheduler.request_of(plan, seq).value_or(-1));
  return found == grammars_.end() ? nullptr : &found->second;
}

void EngineCore::mask(int replica, const StepPlan& plan) {
  const auto [runs, trees] = replicas_.layout(replica);
  for (int seq = 0; seq < std::ssize(runs); ++seq) {
    GrammarState* grammar = grammar_of(replica, plan, seq);
    if (grammar == nullptr || runs[seq].logit_count == 0) continue;
    masks_.assign(runs[seq].logit_count * runner().mask_words(), ~0U);
    grammar->fill_masks(trees[seq], masks_);
    replicas_.mask(replica, runs[seq], masks_);
  }
}

void EngineCore::collect_oldest(StepReport& report) {
  for (int replica = 0; replica < replicas(); ++replica) {
    if (const StepPlan& plan = in_flight_.front()[replica]; !plan.seqs.empty())
      collect(replica, plan, report);
  }
  in_flight_.pop_front();
}

void EngineCore::collect(int replica, const StepPlan& plan, StepReport& report) {
  auto& [controller, scheduler] = planners_[replica];
  const auto [outcomes, trees, time, scores] = replicas_.collect(replica);
  if (controller) controller->learn(plan, trees, outcomes, time);
  scheduler.learn(plan, time);
  for (int seq = 0; seq < std::ssize(plan.seqs); ++seq) {
    const Outcome& outcome = outcomes[seq];
    const std::optional<RequestId> id = scheduler.consume(plan, seq, outcome);
    if (!id) continue;
    if (plan.seqs[seq].scores) {
      const auto end = scores.begin() + outcome.first_logit;
      report.scored.push_back(
          {*id, outcome.cached + 1, {end - (plan.seqs[seq].prefill_rows - outcome.count), end}});
    }
    if (outcome.count == 0) continue;
    Progress progress{
        *id, {outcome.samples, outcome.samples + outcome.count}, outcome.drafts, outcome.finish};
    for (int i = 0; i < outcome.count && !scores.empty(); ++i)
      progress.scores.push_back(scores[outcome.first_logit + outcome.path[i]]);
    follow_grammar(progress, scheduler);
    report.progress.push_back(std::move(progress));
  }
}

void EngineCore::follow_grammar(Progress& progress, Scheduler& scheduler) {
  const auto found = grammars_.find(progress.id);
  if (found == grammars_.end()) return;
  found->second.follow(progress);
  if (progress.failure != nullptr || progress.finish != Finish::kNone) {
    cancel(progress.id);
  } else {
    scheduler.set_max_nodes(progress.id, found->second.max_nodes());
  }
}

}  // namespace forerun
