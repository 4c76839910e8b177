#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <span>

#include "base/stopwatch.h"
#include "runtime/kv_mover.h"
#include "runtime/round_memory.h"
#include "schedule/controller.h"

namespace forerun {

// A round's results on the host. The spans are valid until the next finish().
struct RoundResult {
  std::span<const Outcome> outcomes;
  std::span<const DraftTree> trees;  // only for the controller
  RoundTime time;
  std::span<const Score> scores;  // by logit row; empty unless the plan has scores
};

// The rows and the draft tree of each sequence in the round being verified.
struct Layout {
  std::span<const SequenceRows> runs;
  std::span<const DraftTree> trees;
};

using PruneTrees = std::function<void(std::span<DraftTree>)>;

// Runs a StepPlan on the back end: draft, forward pass and verification, with no download between them.
class ModelRunner {
 public:
  // `drafter` and `folder` may be null.
  ModelRunner(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
              Drafter* drafter, const KvFolder* folder = nullptr);

  // Runs a plan without sequences: its transfers, saves and admissions, and the tower's slice.
  void run_between_rounds(const StepPlan& plan);
  DiskWorker* disk() { return mover_ ? mover_->disk() : nullptr; }

  // Enqueues drafting and the forward pass. A back end that does not run ahead calls `prune` before it
  // assigns rows. A plan without sequences belongs to an idle replica, and has no result to collect.
  void start(const StepPlan& plan, const PruneTrees& prune = {});
  // In a pipeline, start() leaves the layers out. This moves every round on by one stage, and runs this
  // stage's layers for the round that arrives. Start at most one round between two calls.
  void advance();
  bool is_ready()
      const;  // the oldest unfinished round has passed all stages; the next three calls are for it
  // For a plan with grammar masks: waits for the draft trees, while the forward pass runs.
  Layout layout();
  // Uploads a grammar mask for each of the sequence's logit rows.
  void mask(const SequenceRows& run, std::span<const std::uint32_t> masks);
  int mask_words() const { return memory_.masks.width; }
  // Enqueues sampling, verification and the download of the results.
  void finish();
  // Waits for the oldest round in flight.
  RoundResult collect();

  int graphs() const { return static_cast<int>(graphs_.size()); }
  // For tests and benchmarks, which download from it.
  const RoundMemory& memory() const { return memory_; }

 private:
  using GraphKey = std::array<int, 6>;  // the step of a round, then the sizes that it depends on

  struct Shape {
    int seqs;
    int rows;
    int logit_rows;
  };

  // A round from start() to collect().
  struct Round {
    // Download targets.
    Memory outcomes;
    Memory trees;
    Memory scores;
    std::unique_ptr<Fence> arrived;
    Memory runs_to_mask;
    Memory trees_to_mask;
    std::unique_ptr<Fence> layout_arrived;
    // Times prefill rounds on the device, because the host may notice their end late.
    std::unique_ptr<DeviceTimer> timer;

    int lane = 0;
    int stages_reached = 0;
    Shape shape{};
    Batch batch;
    ImageRows images;
    int seqs = 0;  // without padding
    bool has_prefill = false;
    bool has_scores = false;
    bool reports_trees = false;
    bool captures = false;  // its steps run as captured graphs
    Stopwatch since_start;
    Layout layout;
    RoundResult result;

    bool is_timed() const { return has_prefill && timer != nullptr; }
  };

  Round& round_at(std::size_t number) { return rounds_[number % rounds_.size()]; }
  const Lane& lane_of(const Round& round) const { return memory_.lanes[round.lane]; }
  void begin_round_on_ranks(bool has_prefill);
  bool can_capture(const StepPlan& plan) const;
  ImageRows encode_images(const ImagePlan& plan);
  void update_caches(const StepPlan& plan);
  void apply(const StepPlan& plan, const Round& round);
  void admit(const Admission& admission);
  void copy_state(int from, int to);  // rows of RecurrentCache::states
  void grant(const std::vector<BlockGrant>& grants, DeviceTable<int> table);
  void upload_control(const StepPlan& plan, int draft_rows);
  Proposal proposal_for(const Round& round, int seqs, TreeBounds bounds) const;
  DraftWork draft(const Round& round, TreeBounds bounds);
  void size_runs(const Round& round, TreeBounds bounds);
  void replay_draft(const StepPlan& plan, Round& round);
  void run_draft(const StepPlan& plan, const PruneTrees& prune, Round& round);
  void build_batch(const Round& round);
  void forward(const Round& round);
  void verify(const Round& round);
  template <class T>
  std::span<const T> download(const Memory& target, DeviceSpan<T> source, int count);
  Observation observation(const Round& round) const;
  void replay(const Round& round, GraphKey key, auto enqueue_step);

  const Model& model_;
  Backend& backend_;
  Drafter* drafter_;
  int max_tree_rows_;
  Arena arena_;
  RoundMemory memory_;
  std::optional<KvMover> mover_;  // with lower tiers
  std::map<GraphKey, Graph> graphs_;
  std::vector<Round> rounds_;                // a ring
  std::vector<std::int64_t> admission_ids_;  // of the last round
  bool postpones_ = false;                   // the drafter reads the last round's hidden states later
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
  std::size_t collected_ = 0;
  // On a back end that runs ahead, a round's time is the interval between its results and the previous ones.
  Stopwatch since_arrival_;
  std::size_t first_typical_ = 1;  // earlier rounds waited for the host, so their times mislead
};

}  // namespace forerun
