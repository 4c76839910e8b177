#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/round.h"
#include "schedule/scheduler.h"

namespace forerun {

// What one round gave one job.
struct Progress {
  JobId id;
  std::vector<Pick> picks;  // all but the last were drafted
  DraftCounts drafts;
  Finish finish;
};

struct Arrival {
  JobId id;
  int cached;  // as in Admission
};

struct StepReport {
  std::vector<Arrival> admitted;  // their first round began in this step; again after a preemption
  std::vector<Progress> progress;
};

// The request loop, in tokens. On a queued back end it keeps a round in flight while it plans the next.
class Generator {
 public:
  // The model and the drafter, which may be null, must outlive it.
  Generator(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens, Drafter* drafter);

  JobId add(Job job) { return scheduler_.add(std::move(job)); }
  void cancel(JobId id) { scheduler_.cancel(id); }
  void limit_nodes(int nodes) { scheduler_.limit_nodes(nodes); }
  StepReport step();

  const Scheduler& scheduler() const { return scheduler_; }
  const Rounds& rounds() const { return rounds_; }

 private:
  std::unique_ptr<Controller> controller_;  // null for trees of a fixed size
  Scheduler scheduler_;
  Rounds rounds_;
  std::size_t lookahead_;
  std::deque<StepPlan> in_flight_;
};

}  // namespace forerun
