#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "schedule/controller.h"
#include "schedule/kv_cache_manager.h"

namespace forerun {

// Decides who runs, first come first served. It may plan a round before it has heard of the one before, so it
// reserves for the most that rounds in flight can accept. Rounds run in order, so a slot or block that is
// given away while an earlier round still names it is not touched before that round ends.
class Scheduler {
 public:
  // `controller` is null for trees of a fixed size. The ids of replica i of n leave the remainder i.
  explicit Scheduler(const Limits& limits, Controller* controller = nullptr, int replica = 0,
                     int replicas = 1, CacheKinds kinds = {});

  JobId add(TokenizedRequest job);
  void cancel(JobId id);

  // Caps the trees of later plans, below the limits. At 0, only prompts run.
  void limit_nodes(int nodes) { max_nodes_ = lesser(nodes, limits_.drafts.max_nodes); }

  // The same for one running job.
  void cap_nodes(JobId id, int nodes);

  int unfinished() const { return static_cast<int>(waiting_.size() + running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int free_blocks() const { return blocks_.free(); }
  int preemptions() const { return preemptions_; }

  // Without turns if nothing can run until the rounds in flight are heard of.
  StepPlan plan();

  // The job of turn `index`. Nothing if that was cancelled, ended or preempted since.
  std::optional<JobId> job_of(const StepPlan& plan, int index) const;
  // Takes that turn's outcome, and returns job_of().
  std::optional<JobId> consume(const StepPlan& plan, int index, const Outcome& outcome);

 private:
  struct Entry {
    JobId id;
    TokenizedRequest job;
    // While it runs:
    std::int64_t admission_id = 0;
    int slot = -1;
    BlockChain chain;
    int cached = 0;           // by the rounds that have been heard of
    int prompt_left = 0;      // rows that no plan has yet
    int least_in_flight = 0;  // tokens that planned rounds will give
    int most_in_flight = 0;
    int lag = 0;  // confirmed tokens that the neural drafter has not been asked to read

    int length() const { return static_cast<int>(job.tokens.size()); }
    bool decodes() const { return prompt_left == 0 && length() + least_in_flight < job.max_length; }
    bool scores() const { return job.scores_prompt && length() == job.prompt_length; }
    bool is_static() const { return job.tree.size > 0; }
    // A bound on the index of the next tree's root.
    int last_root_index() const { return lesser(length() + most_in_flight, job.max_length - 1) - 1; }
  };

  std::ptrdiff_t place_of(std::int64_t admission_id) const;  // in running_, or -1
  bool reserve(Entry& entry, int cells, StepPlan& plan);
  void release(Entry& entry);
  bool make_room_for_roots(StepPlan& plan);
  Load load_of(const std::vector<Entry*>& decoding) const;
  float trust_of(const Entry& entry) const {
    return controller_ != nullptr ? controller_->trust(entry.slot) : 1;
  }
  Sizing fixed_sizing(int seqs) const;
  int static_nodes(const Entry& entry, int seqs) const;
  void plan_trees(StepPlan& plan);
  void add_tree(Entry& entry, int wanted, bool neural, StepPlan& plan);
  void add_turn(Entry& entry, SequencePlan seq, StepPlan& plan);
  void plan_prompts(StepPlan& plan, bool may_admit);
  bool is_being_read(const Entry& newcomer, int cached) const;
  bool admit_next(StepPlan& plan);

  Limits limits_;
  CacheKinds kinds_;
  Controller* controller_;
  int max_nodes_ = limits_.drafts.max_nodes;
  BlockPool slots_;
  KvCacheManager blocks_;
  std::deque<Entry> waiting_;
  std::vector<Entry> running_;  // by ticket, so oldest first
  JobId next_id_;
  int id_step_;
  std::int64_t next_admission_id_ = 0;
  int preemptions_ = 0;
  bool is_next_held_ = false;  // the first waiting job was last passed over, though a slot was free
  std::size_t probed_ = 0;     // requests take turns at being probed
};

}  // namespace forerun
