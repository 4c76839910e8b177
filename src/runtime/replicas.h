#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/model_runner.h"

namespace forerun {

// ModelRunner's interface over all data-parallel replicas. The first rank plans for all ranks and sends them
// commands. A replica's ranks compute the same trees and tokens, so only its first rank reports results. With
// a single rank, there is one replica and nothing is sent.
class Replicas {
 public:
  Replicas(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens, Drafter* drafter,
           const KvFolder* folder);
  ~Replicas();
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;

  int size() const { return ranks_ != nullptr ? ranks_->layout().dp : 1; }
  const ModelRunner& own() const { return runner_; }

  // Takes one plan for each replica; an idle replica's has no sequences. Only a single rank uses `prune`.
  void start(std::span<const StepPlan> plans, const PruneTrees& prune);
  void run_between_rounds(int replica, const StepPlan& plan);  // as in ModelRunner
  void advance();                                              // as in ModelRunner
  DiskWorker* disk() { return runner_.disk(); }
  Layout layout(int replica);
  void mask(int replica, const SequenceRows& run, std::span<const std::uint32_t> masks);
  void finish(std::span<const StepPlan> plans);
  RoundResult collect(int replica);

  // Runs the first rank's commands, until that rank destroys its Replicas.
  void follow();

 private:
  enum class Command { kStart, kAdvance, kBetweenRounds, kLayout, kMask, kFinish, kCollect, kStop };

  int first_rank_of(int replica) const { return replica * world_->size() / size(); }
  void send_to_replica(int replica, const std::string& message) const;

  Ranks* ranks_;
  Peers* world_;  // null with a single rank
  bool has_stages_;
  ModelRunner runner_;
  // Buffers for the last reply from another replica.
  std::vector<SequenceRows> runs_;
  std::vector<DraftTree> trees_;
  std::vector<Outcome> outcomes_;
  std::vector<Score> scores_;
};

}  // namespace forerun
