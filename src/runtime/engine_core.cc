#include "runtime/engine_core.h"

#include <algorithm>
#include <utility>

namespace forerun {

Generator::Generator(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
                     Drafter* drafter)
    : replicas_(model, limits, eos_tokens, drafter), lookahead_(model.backend().traits().queued ? 1 : 0) {
  for (int replica = 0; replica < replicas(); ++replica) {
    auto controller =
        limits.drafts.hints ? std::make_unique<Controller>(limits, *limits.drafts.hints) : nullptr;
    Scheduler scheduler(limits, controller.get(), replica, replicas(),
                        {model.config().expiring_window(), model.config().recurrent_layers() > 0});
    planners_.push_back({std::move(controller), std::move(scheduler)});
  }
}

JobId Generator::add(Job job, std::unique_ptr<Constraint> constraint) {
  job.sampling.is_masked = constraint != nullptr;
  const auto idlest =
      std::ranges::min_element(planners_, {}, [](const Planner& own) { return own.scheduler.unfinished(); });
  const JobId id = idlest->scheduler.add(std::move(job));
  if (constraint) guides_.emplace(id, std::move(constraint));
  return id;
}

void Generator::cancel(JobId id) {
  scheduler_of(id).cancel(id);
  guides_.erase(id);
}

void Generator::limit_nodes(int nodes) {
  for (Planner& planner : planners_) planner.scheduler.limit_nodes(nodes);
}

int Generator::total(int (Scheduler::*count)() const) const {
  int sum = 0;
  for (const Planner& planner : planners_) sum += (planner.scheduler.*count)();
  return sum;
}

StepReport Generator::step() {
  StepReport report;
  // The round after the last one in flight goes out first, so the device does not wait for the host.
  for (bool has_heard = false; in_flight_.size() <= lookahead_;) {
    Plans plans;
    for (Planner& planner : planners_) {
      plans.push_back(planner.scheduler.plan());
      for (const Admission& admission : plans.back().admissions)
        report.admitted.push_back({admission.id, admission.cached});
    }
    if (std::ranges::all_of(plans, [](const StepPlan& plan) { return plan.turns.empty(); })) break;
    replicas_.start(plans, [&](std::span<DraftTree> trees) {
      for (int turn = 0; turn < std::ssize(trees); ++turn) {
        if (Guide* guide = guide_of(0, plans[0], turn)) guide->prune(trees[turn]);
      }
    });
    // The grammars must know what the round before has accepted.
    has_heard = !in_flight_.empty() && std::ranges::any_of(plans, &StepPlan::has_masks);
    if (has_heard) hear_oldest(report);
    for (int replica = 0; replica < replicas(); ++replica) {
      if (plans[replica].has_masks) mask(replica, plans[replica]);
    }
    replicas_.finish(plans);
    in_flight_.push_back(std::move(plans));
    if (has_heard) return report;
  }
  if (!in_flight_.empty()) hear_oldest(report);
  return report;
}

Guide* Generator::guide_of(int replica, const StepPlan& plan, int turn) {
  const auto found = guides_.find(planners_[replica].scheduler.job_of(plan, turn).value_or(-1));
  return found == guides_.end() ? nullptr : &found->second;
}

void Generator::mask(int replica, const StepPlan& plan) {
  const auto [runs, trees] = replicas_.layout(replica);
  for (int turn = 0; turn < std::ssize(runs); ++turn) {
    Guide* guide = guide_of(replica, plan, turn);
    if (guide == nullptr || runs[turn].logit_count == 0) continue;
    masks_.assign(runs[turn].logit_count * rounds().mask_words(), ~0U);
    guide->fill_masks(trees[turn], masks_);
    replicas_.mask(replica, runs[turn], masks_);
  }
}

void Generator::hear_oldest(StepReport& report) {
  for (int replica = 0; replica < replicas(); ++replica) {
    if (const StepPlan& plan = in_flight_.front()[replica]; !plan.turns.empty()) hear(replica, plan, report);
  }
  in_flight_.pop_front();
}

void Generator::hear(int replica, const StepPlan& plan, StepReport& report) {
  auto& [controller, scheduler] = planners_[replica];
  const auto [outcomes, trees, time, scores] = replicas_.collect(replica);
  if (controller) controller->learn(plan, trees, outcomes, time);
  for (int turn = 0; turn < std::ssize(plan.turns); ++turn) {
    const Outcome& outcome = outcomes[turn];
    const std::optional<JobId> id = scheduler.consume(plan, turn, outcome);
    if (!id) continue;
    if (plan.turns[turn].scores) {
      const auto end = scores.begin() + outcome.first_logit;
      report.scored.push_back(
          {*id, outcome.cached + 1, {end - (plan.turns[turn].prompt_rows - outcome.count), end}});
    }
    if (outcome.count == 0) continue;
    Progress progress{*id, {outcome.picks, outcome.picks + outcome.count}, outcome.drafts, outcome.finish};
    for (int i = 0; i < outcome.count && !scores.empty(); ++i)
      progress.scores.push_back(scores[outcome.first_logit + outcome.path[i]]);
    follow_grammar(progress);
    report.progress.push_back(std::move(progress));
  }
}

void Generator::follow_grammar(Progress& progress) {
  const auto found = guides_.find(progress.id);
  if (found == guides_.end()) return;
  const bool is_slow = found->second.follow(progress);
  if (progress.failure != nullptr || progress.finish != Finish::kNone) {
    cancel(progress.id);
  } else if (is_slow) {
    scheduler_of(progress.id).cap_nodes(progress.id, progress.drafts.proposed / 2 + 1);
  }
}

}  // namespace forerun
