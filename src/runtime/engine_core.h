#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "runtime/grammar_state.h"
#include "runtime/replicas.h"
#include "schedule/scheduler.h"

namespace forerun {

// One round's output for one request.
struct Progress {
  RequestId id;
  std::vector<SampledToken> samples;  // all but the last were drafted
  DraftCounts drafts;
  Finish finish;
  std::vector<Score> scores;      // for each sample; empty unless the round has scores
  const char* failure = nullptr;  // a grammar error, which voids the last sample
};

// The prompt log-probabilities of one prefill chunk. They are reported again after a preemption.
struct ScoredChunk {
  RequestId id;
  int position;  // of the first token that is scored
  std::vector<Score> scores;
};

struct Admitted {
  RequestId id;
  int cached;  // prompt tokens found in the prefix cache
};

struct StepReport {
  std::vector<Admitted> admitted;  // prefill began in this step, also after a preemption
  std::vector<ScoredChunk> scored;
  std::vector<Progress> progress;
  std::string disk_error;  // empty unless a write to the prefix cache's folder has failed
};

// Schedules and runs rounds, on token ids only. On a back end that runs ahead, it keeps one round in flight
// while it plans the next. In a pipeline, it keeps one in each stage.
class EngineCore {
 public:
  // `model`, `drafter` and `folder` must outlive the core. The last two may be null.
  EngineCore(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens, Drafter* drafter,
             const KvFolder* folder = nullptr);
  ~EngineCore();  // waits until the prefix cache's entries are on the disk
  EngineCore(const EngineCore&) = delete;
  EngineCore& operator=(const EngineCore&) = delete;

  void add(RequestId id, TokenizedRequest request, std::unique_ptr<Constraint> constraint);
  // For callers without ids of their own: the ids count from 0.
  RequestId add(TokenizedRequest request, std::unique_ptr<Constraint> constraint = nullptr) {
    add(next_id_, std::move(request), std::move(constraint));
    return next_id_++;
  }
  void cancel(RequestId id);
  void limit_nodes(int nodes);  // caps the tree size; at 0, only prefill runs
  StepReport step();
  // Every rank but the first calls only this, and runs the rounds that the first sends.
  void follow() { replicas_.follow(); }

  int unfinished() const { return total(&Scheduler::unfinished); }
  int total(int (Scheduler::*count)() const) const;  // summed over the replicas
  bool has_disk_work();                              // only later steps, or the destructor, finish it
  int replicas() const { return replicas_.size(); }
  const ModelRunner& runner() const { return replicas_.own(); }

 private:
  // The scheduling state of one data-parallel replica.
  struct Planner {
    std::unique_ptr<Controller> controller;  // null for trees of a fixed size
    Scheduler scheduler;
  };
  using Plans = std::vector<StepPlan>;  // by replica

  std::optional<Plans> start_round(StepReport& report);
  void finish_round(const Plans& plans);
  bool run_rounds(StepReport& report);
  bool run_stages(StepReport& report);
  void transfer_between_rounds();
  void collect_disk_jobs(bool waits, StepReport& report);
  GrammarState* grammar_of(int replica, const StepPlan& plan, int seq);
  void mask(int replica, const StepPlan& plan);
  void collect_oldest(StepReport& report);
  void collect(int replica, const StepPlan& plan, StepReport& report);
  void follow_grammar(Progress& progress, Scheduler& scheduler);

  Replicas replicas_;
  std::deque<Planner> planners_;
  RequestId next_id_ = 0;
  std::size_t lookahead_;
  bool has_stages_;
  std::deque<Plans> in_flight_;
  std::map<RequestId, GrammarState> grammars_;
  std::vector<std::uint32_t> masks_;
};

}  // namespace forerun
