#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <span>

#include "backend/arena.h"
#include "base/stopwatch.h"
#include "draft/drafter.h"
#include "models/model.h"
#include "runtime/image_encoder.h"
#include "runtime/kv_mover.h"
#include "schedule/controller.h"

namespace forerun {

RoundSizes sizes_of(const Limits& limits);

// All the device memory that rounds use, allocated once.
struct RoundMemory {
  RoundMemory(Arena& arena, const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens);

  Activations activations;
  Sequences sequences;
  DeviceSpan<BlockGrant> grants;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<DraftControl> control;
  Batch batch;
  DeviceSpan<BatchTotals> totals;
  Caches caches;
  DeviceSpan<SampledToken> samples;
  void* sample_scratch;
  DeviceTable<std::uint32_t> masks;
  DeviceSpan<Outcome> outcomes;
  DeviceSpan<Score> scores;
  std::optional<ImageEncoder> images;
};

// Where the prefix cache's entries lie. `drafter` may be null.
std::vector<CacheRegion> regions_of(const RoundMemory& memory, const Drafter* drafter);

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
  static constexpr int kMaxInFlight = 2;

  // `drafter` and `folder` may be null.
  ModelRunner(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
              Drafter* drafter, const KvFolder* folder = nullptr);

  // Runs a plan without sequences: its transfers, saves and admissions, and the tower's slice.
  void run_between_rounds(const StepPlan& plan);
  DiskWorker* disk() { return mover_ ? mover_->disk() : nullptr; }

  // Enqueues drafting and the forward pass. A back end that does not run ahead calls `prune` before it
  // assigns rows. A plan without sequences belongs to an idle replica, and has no result to collect.
  void start(const StepPlan& plan, const PruneTrees& prune = {});
  // For a plan with grammar masks: waits for the draft trees, while the forward pass runs.
  Layout layout();
  // Uploads a grammar mask for each of the sequence's logit rows.
  void mask(const SequenceRows& run, std::span<const std::uint32_t> masks);
  int mask_words() const { return memory_.masks.width; }
  // Enqueues sampling, verification and the download of the results.
  void finish(const StepPlan& plan);
  // Waits for the oldest round in flight.
  RoundResult collect();

  int graphs() const { return static_cast<int>(graphs_.size()); }
  // For tests and benchmarks, which download from it.
  const RoundMemory& memory() const { return memory_; }

 private:
  using GraphKey = std::array<int, 6>;  // the stage, then the sizes that it depends on

  struct Shape {
    int seqs;
    int rows;
    int logit_rows;
  };

  // Download targets for one round in flight.
  struct HostBuffers {
    Memory outcomes;
    Memory trees;
    Memory scores;
    std::unique_ptr<Fence> arrived;
    // Times prefill rounds on the device, because the host may notice their end late.
    std::unique_ptr<DeviceTimer> timer;
    bool is_timed = false;
    RoundResult result;
  };

  ImageRows encode_images(const ImagePlan& plan);
  void update_caches(const StepPlan& plan);
  void apply(const StepPlan& plan);
  void admit(const Admission& admission);
  void copy_state(int from, int to);  // rows of RecurrentCache::states
  void grant(const std::vector<BlockGrant>& grants, DeviceTable<int> table);
  void upload_control(const StepPlan& plan, int draft_rows);
  Proposal proposal_for(int seqs, TreeBounds bounds) const;
  DraftWork draft(TreeBounds bounds);
  void size_runs(TreeBounds bounds);
  void replay_draft(const StepPlan& plan);
  void run_draft(const StepPlan& plan, const PruneTrees& prune);
  bool is_padded(const StepPlan& plan) const { return backend_.traits().runs_ahead() && !plan.has_prefill; }
  void forward(const ImageRows& images);
  void verify();
  template <class T>
  std::span<const T> download(const Memory& target, DeviceSpan<T> source, int count);
  Batch current_batch() const;
  Observation observation() const;
  void replay(GraphKey key, auto enqueue_stage);

  const Model& model_;
  Backend& backend_;
  Drafter* drafter_;
  AuxHiddenStates aux_hidden_states_;
  int max_tree_rows_;
  Arena arena_;
  RoundMemory memory_;
  std::optional<KvMover> mover_;  // with lower tiers
  std::map<GraphKey, Graph> graphs_;
  std::array<HostBuffers, kMaxInFlight> host_buffers_;
  Memory runs_to_mask_;
  Memory trees_to_mask_;
  Layout layout_;
  std::unique_ptr<Fence> layout_arrived_;
  // The state of the round between start() and finish().
  Shape shape_{};
  std::vector<std::int64_t> admission_ids_;
  bool postpones_ = false;  // the drafter reads this round's hidden states later
  bool captures_ = false;   // the stages run as captured graphs
  RoundTime time_;
  Stopwatch since_start_;
  std::size_t enqueued_ = 0;
  std::size_t collected_ = 0;
  // On a back end that runs ahead, a round's time is the interval between its results and the previous ones.
  Stopwatch since_arrival_;
  std::size_t first_typical_ = 1;  // earlier rounds waited for the host, so their times mislead
};

}  // namespace forerun
