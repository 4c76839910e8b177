#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/model_runner.h"

namespace forerun {

// The rounds of all replicas, with the calls of Rounds. The first rank plans for all, and the others do as it
// says. The ranks of a replica reach the same trees and tokens, so its first speaks for it. Without ranks,
// there is one replica and nothing is sent.
class Replicas {
 public:
  Replicas(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens, Drafter* drafter);
  ~Replicas();
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;

  int size() const { return ranks_ != nullptr ? ranks_->layout().dp : 1; }
  const ModelRunner& own() const { return runner_; }

  // A plan for each replica; that of an idle one has no turns. Only a lone rank prunes.
  void start(std::span<const StepPlan> plans, const std::function<void(std::span<DraftTree>)>& prune);
  Layout layout(int replica);
  void mask(int replica, const SequenceRows& run, std::span<const std::uint32_t> masks);
  void finish(std::span<const StepPlan> plans);
  RoundResult collect(int replica);

  // For the other ranks: returns when the first has destroyed its own.
  void follow();

 private:
  enum class Command { kStart, kLayout, kMask, kFinish, kCollect, kStop };

  int first_rank_of(int replica) const { return replica * ranks_->layout().replica_ranks(); }
  void tell(int replica, const std::string& message) const;

  Ranks* ranks_;
  ModelRunner runner_;
  // What another replica has said last.
  std::vector<SequenceRows> runs_;
  std::vector<DraftTree> trees_;
  std::vector<Outcome> outcomes_;
  std::vector<Score> scores_;
};

}  // namespace forerun
