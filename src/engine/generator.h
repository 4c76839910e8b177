#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "engine/guide.h"
#include "engine/round.h"
#include "schedule/scheduler.h"

namespace forerun {

// What one round gave one job.
struct Progress {
  JobId id;
  std::vector<Pick> picks;  // all but the last were drafted
  DraftCounts drafts;
  Finish finish;
  std::vector<Score> scores;      // for each pick, in a round that has any
  const char* failure = nullptr;  // of its grammar, which makes the last pick void
};

// The scores of a chunk of a prompt. After a preemption they come again.
struct ScoredChunk {
  JobId id;
  int position;  // of the first token that is scored
  std::vector<Score> scores;
};

struct Arrival {
  JobId id;
  int cached;  // as in Admission
};

struct StepReport {
  std::vector<Arrival> admitted;  // their first round began in this step; again after a preemption
  std::vector<ScoredChunk> scored;
  std::vector<Progress> progress;
};

// The request loop, in tokens. On a queued back end it keeps a round in flight while it plans the next.
class Generator {
 public:
  // The model and the drafter, which may be null, must outlive it.
  Generator(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens, Drafter* drafter);

  JobId add(Job job, std::unique_ptr<Constraint> constraint = nullptr);
  void cancel(JobId id);
  void limit_nodes(int nodes) { scheduler_.limit_nodes(nodes); }
  StepReport step();

  const Scheduler& scheduler() const { return scheduler_; }
  const Rounds& rounds() const { return rounds_; }

 private:
  Guide* guide_of(const StepPlan& plan, int turn);
  void mask(const StepPlan& plan);
  void hear_oldest(StepReport& report);
  void follow_grammar(Progress& progress);

  std::unique_ptr<Controller> controller_;  // null for trees of a fixed size
  Scheduler scheduler_;
  Rounds rounds_;
  std::size_t lookahead_;
  std::deque<StepPlan> in_flight_;
  std::map<JobId, Guide> guides_;
  std::vector<std::uint32_t> masks_;
};

}  // namespace forerun
