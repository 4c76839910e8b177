#include "engine/generator.h"

#include <utility>

namespace forerun {

Generator::Generator(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
                     Drafter* drafter)
    : controller_(limits.drafts.hints ? std::make_unique<Controller>(limits, *limits.drafts.hints) : nullptr),
      scheduler_(limits, controller_.get()),
      rounds_(model, limits, eos_tokens, drafter),
      lookahead_(model.backend().traits().queued ? 1 : 0) {}

JobId Generator::add(Job job, std::unique_ptr<Constraint> constraint) {
  job.sampling.is_masked = constraint != nullptr;
  const JobId id = scheduler_.add(std::move(job));
  if (constraint) guides_.emplace(id, std::move(constraint));
  return id;
}

void Generator::cancel(JobId id) {
  scheduler_.cancel(id);
  guides_.erase(id);
}

StepReport Generator::step() {
  StepReport report;
  // The round after the last one in flight goes out first, so the device does not wait for the host.
  for (bool has_heard = false; in_flight_.size() <= lookahead_;) {
    StepPlan plan = scheduler_.plan();
    if (plan.turns.empty()) break;
    for (const Admission& admission : plan.admissions)
      report.admitted.push_back({admission.id, admission.cached});
    rounds_.start(plan, [&](std::span<DraftTree> trees) {
      for (int turn = 0; turn < std::ssize(trees); ++turn) {
        if (Guide* guide = guide_of(plan, turn)) guide->prune(trees[turn]);
      }
    });
    if (plan.has_masks) {
      // The grammars must know what the round before has accepted.
      has_heard = !in_flight_.empty();
      if (has_heard) hear_oldest(report);
      mask(plan);
    }
    rounds_.finish(plan);
    in_flight_.push_back(std::move(plan));
    if (has_heard) return report;
  }
  if (!in_flight_.empty()) hear_oldest(report);
  return report;
}

Guide* Generator::guide_of(const StepPlan& plan, int turn) {
  const auto found = guides_.find(scheduler_.job_of(plan, turn).value_or(-1));
  return found == guides_.end() ? nullptr : &found->second;
}

void Generator::mask(const StepPlan& plan) {
  const auto [runs, trees] = rounds_.layout();
  for (int turn = 0; turn < std::ssize(runs); ++turn) {
    Guide* guide = guide_of(plan, turn);
    if (guide == nullptr || runs[turn].logit_count == 0) continue;
    masks_.assign(runs[turn].logit_count * rounds_.mask_words(), ~0U);
    guide->fill_masks(trees[turn], masks_);
    rounds_.mask(runs[turn], masks_);
  }
}

void Generator::hear_oldest(StepReport& report) {
  const StepPlan& plan = in_flight_.front();
  const auto [outcomes, trees, time, scores] = rounds_.collect();
  if (controller_) controller_->learn(plan, trees, outcomes, time);
  for (int turn = 0; turn < std::ssize(plan.turns); ++turn) {
    const Outcome& outcome = outcomes[turn];
    const std::optional<JobId> id = scheduler_.consume(plan, turn, outcome);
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
  in_flight_.pop_front();
}

void Generator::follow_grammar(Progress& progress) {
  const auto found = guides_.find(progress.id);
  if (found == guides_.end()) return;
  const bool is_slow = found->second.follow(progress);
  if (progress.failure != nullptr || progress.finish != Finish::kNone) {
    cancel(progress.id);
  } else if (is_slow) {
    scheduler_.cap_nodes(progress.id, progress.drafts.proposed / 2 + 1);
  }
}

}  // namespace forerun
