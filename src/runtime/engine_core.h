#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "runtime/grammar_state.h"
#include "runtime/replicas.h"
#include "schedule/scheduler.h"

namespace forerun {

// What one round gave one job.
struct Progress {
  JobId id;
  std::vector<SampledToken> samples;  // all but the last were drafted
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
class EngineCore {
 public:
  // The model and the drafter, which may be null, must outlive it.
  EngineCore(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
             Drafter* drafter);

  JobId add(TokenizedRequest job, std::unique_ptr<Constraint> constraint = nullptr);
  void cancel(JobId id);
  void limit_nodes(int nodes);
  StepReport step();
  // In place of all those, on any rank but the first.
  void follow() { replicas_.follow(); }

  int unfinished() const { return total(&Scheduler::unfinished); }
  int total(int (Scheduler::*count)() const) const;  // over the replicas
  int replicas() const { return replicas_.size(); }
  const ModelRunner& rounds() const { return replicas_.own(); }

 private:
  // The host's side of a replica.
  struct Planner {
    std::unique_ptr<Controller> controller;  // null for trees of a fixed size
    Scheduler scheduler;
  };
  using Plans = std::vector<StepPlan>;  // by replica

  Scheduler& scheduler_of(JobId id) { return planners_[id % planners_.size()].scheduler; }
  GrammarState* grammar_of(int replica, const StepPlan& plan, int seq);
  void mask(int replica, const StepPlan& plan);
  void hear_oldest(StepReport& report);
  void hear(int replica, const StepPlan& plan, StepReport& report);
  void follow_grammar(Progress& progress);

  Replicas replicas_;
  std::deque<Planner> planners_;
  std::size_t lookahead_;
  std::deque<Plans> in_flight_;
  std::map<JobId, GrammarState> grammars_;
  std::vector<std::uint32_t> masks_;
};

}  // namespace forerun
