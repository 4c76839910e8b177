#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "schedule/chunk_sizer.h"
#include "schedule/controller.h"
#include "schedule/kv_cache_manager.h"
#include "schedule/tile_cache.h"

namespace forerun {

// Continuous batching, with chunked prefill and preemption. Requests are served in order of
// arrival, except that short prompts overtake a long one. A round may be planned before the previous one's
// results arrive, so the scheduler reserves blocks for the most tokens that rounds in flight can accept.
// Rounds run in order, so a slot or block can be reassigned while a round in flight still uses it. That does
// not hold in a pipeline, where a round starts before earlier ones are committed. There a request decodes, is
// preempted or gives up its blocks only while it has no round in flight.
class Scheduler {
 public:
  // `controller` is null for trees of a fixed size.
  explicit Scheduler(const Limits& limits, Controller* controller = nullptr, CacheKinds kinds = {},
                     DiskProbe is_on_disk = {});

  void add(RequestId id, TokenizedRequest request);
  void cancel(RequestId id);  // ignores an unknown id

  // Caps the tree size in later plans. At 0, only prefill runs.
  void limit_nodes(int nodes) { max_nodes_ = lesser(nodes, limits_.drafts.max_nodes); }

  // Caps the tree size of one running request.
  void set_max_nodes(RequestId id, int nodes);

  int unfinished() const { return static_cast<int>(waiting_.size() + running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int free_blocks() const { return blocks_.free(); }
  int preemptions() const { return preemptions_; }

  // The plan has no sequences if nothing can run until the rounds in flight are consumed. Such a plan
  // must still be run if it has_work(), as for a tile's slice.
  StepPlan plan();
  // For a time without rounds: a plan with only transfers and saves.
  StepPlan plan_transfers();
  void finish(const DiskJob& job) { blocks_.finish(job); }
  bool has_unsaved() const { return blocks_.has_unsaved(); }  // entries that wait to be written to the disk

  // The request of the plan's sequence `index`, unless it has since been cancelled, finished or preempted.
  std::optional<RequestId> request_of(const StepPlan& plan, int index) const;
  // Applies the outcome of the plan's sequence `index`, and returns its request as request_of() does.
  std::optional<RequestId> consume(const StepPlan& plan, int index, const Outcome& outcome);
  void learn(const StepPlan& plan, const RoundTime& time);

 private:
  struct Entry {
    RequestId id;
    TokenizedRequest request;
    std::optional<int> uncached;  // while it waits: the tokens that the prefix cache lacked when last asked
    std::optional<std::int64_t> loads;  // while it waits: see KvCacheManager::load_prefix()
    // The remaining fields are set on admission.
    std::int64_t admission_id = 0;
    int slot = -1;
    BlockChain chain;
    int cached = 0;           // tokens with KV, as of the last consumed round
    int prefill_left = 0;     // prompt tokens not yet in any plan
    int least_in_flight = 0;  // bounds on the tokens that the rounds in flight will add
    int most_in_flight = 0;
    int lag = 0;                // confirmed tokens that the neural drafter has not been asked to read
    int rounds_in_stages = 0;   // always 0 without a pipeline
    bool is_cancelled = false;  // it ends with those rounds

    int length() const { return static_cast<int>(request.tokens.size()); }
    bool decodes() const {
      return prefill_left == 0 && rounds_in_stages == 0 && length() + least_in_flight < request.max_length;
    }
    int planned() const { return length() - prefill_left; }  // prompt tokens that are cached or in a plan
    // No round in flight has it, so `cached` also counts the tokens in its recurrent state.
    bool has_settled() const { return most_in_flight == 0 && (prefill_left == 0 || cached == planned()); }
    bool scores() const { return request.scores_prompt && length() == request.prompt_length; }
    bool is_static() const { return request.tree.size > 0; }
    // An upper bound on the cache index of the next tree's root.
    int last_root_index() const { return lesser(length() + most_in_flight, request.max_length - 1) - 1; }
  };

  std::ptrdiff_t running_index_of(std::int64_t admission_id) const;  // -1 if it is not running
  bool reserve(Entry& entry, int cells, StepPlan& plan);
  TokenizedRequest retire(std::vector<Entry>::iterator entry, bool saves_state);
  // Without host slots, a preempted request's blocks are overwritten at once, and its state is of no use.
  bool saves_preempted_states() const { return limits_.tiers.slots[kSnapshotEntry] > 0; }
  bool must_settle() const;
  bool reserve_or_preempt(StepPlan& plan);
  Load load_of(const std::vector<Entry*>& decoding) const;
  float trust_of(const Entry& entry) const {
    return controller_ != nullptr ? controller_->trust(entry.slot) : 1;
  }
  Sizing fixed_sizing(int seqs) const;
  int static_nodes(const Entry& entry, int seqs) const;
  void plan_decode(StepPlan& plan);
  void add_tree(Entry& entry, int wanted, bool neural, StepPlan& plan);
  void add_sequence(Entry& entry, SequencePlan seq, StepPlan& plan);

  // In scheduler_prefill.cc.
  struct ChunkRoom;
  void plan_prefill(StepPlan& plan, bool may_admit);
  void plan_short_prompts(int longest, ChunkRoom& room, StepPlan& plan, bool may_admit);
  void fit_chunk(const Entry& entry, ChunkRoom& room) const;
  bool add_chunk(Entry& entry, ChunkRoom& room, StepPlan& plan);
  const Entry* oldest_prompt() const;  // null if no request is in prefill
  std::span<const Token> reusable_tokens(const Entry& entry) const;
  BlockChain match_prefix(const Entry& entry);
  int uncached(Entry& entry);
  bool awaits_shared_prefill(const Entry& newcomer, int cached) const;
  bool admit_next(StepPlan& plan);
  bool admit(const std::deque<Entry>::iterator& waiting, int most_uncached, StepPlan& plan);

  // In scheduler_images.cc.
  struct SlicedTile {
    TileKey key;
    TileSlice slice;  // the last one planned
  };
  void plan_next_slice(ImagePlan& plan);
  int add_images(Entry& entry, int rows, ChunkRoom& room, ImagePlan& plan);
  const std::vector<int>* add_tile(Entry& entry, const PromptTile& tile, const ChunkRoom& room,
                                   ImagePlan& plan);

  Limits limits_;
  CacheKinds kinds_;
  Controller* controller_;
  int max_nodes_ = limits_.drafts.max_nodes;
  std::vector<int> free_slots_;  // taken from the back
  KvCacheManager blocks_;
  TileCache tiles_{limits_.images.cached_rows};
  std::optional<SlicedTile> sliced_;  // it has rows in `tiles_`, but they are not complete
  std::optional<ChunkSizer> chunks_;
  int last_chunk_ = limits_.prefill_chunk;  // the last plan's limit on prefill rows
  std::vector<StateSave> saves_;            // for the next plan that is run
  std::deque<Entry> waiting_;
  std::vector<Entry> running_;  // sorted by admission_id, so oldest first
  std::int64_t next_admission_id_ = 0;
  int preemptions_ = 0;
  bool is_next_held_ = false;    // the first waiting request was not admitted, despite a free slot
  std::size_t next_probed_ = 0;  // rotates the requests that a probe drafts for
};

}  // namespace forerun
