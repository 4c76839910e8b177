#include "engine/generator.h"

#include <utility>

namespace forerun {

Generator::Generator(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
                     Drafter* drafter)
    : controller_(limits.drafts.hints ? std::make_unique<Controller>(limits, *limits.drafts.hints) : nullptr),
      scheduler_(limits, controller_.get()),
      rounds_(model, limits, eos_tokens, drafter, controller_.get()),
      lookahead_(model.backend().traits().queued ? 1 : 0) {}

StepReport Generator::step() {
  StepReport report;
  // The round after the last one in flight goes out first, so the device does not wait for the host.
  while (in_flight_.size() <= lookahead_) {
    StepPlan plan = scheduler_.plan();
    if (plan.turns.empty()) break;
    for (const Admission& admission : plan.admissions)
      report.admitted.push_back({admission.id, admission.cached});
    rounds_.enqueue(plan);
    in_flight_.push_back(std::move(plan));
  }
  if (in_flight_.empty()) return report;

  const StepPlan& plan = in_flight_.front();
  const auto [outcomes, trees, time] = rounds_.collect();
  if (controller_) controller_->learn(plan, trees, outcomes, time);
  for (int turn = 0; turn < std::ssize(plan.turns); ++turn) {
    const Outcome& outcome = outcomes[turn];
    const std::optional<JobId> id = scheduler_.consume(plan, turn, outcome);
    if (id && outcome.count > 0) {
      report.progress.push_back(
          {*id, {outcome.picks, outcome.picks + outcome.count}, outcome.drafts, outcome.finish});
    }
  }
  in_flight_.pop_front();
  return report;
}

}  // namespace forerun
