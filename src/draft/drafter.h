#pragma once

#include <span>

#include "backend/backend.h"
#include "models/model.h"
#include "state/draft_profile.h"

namespace forerun {

// The largest round, for which a drafter allocates its memory.
struct RoundSizes {
  int slots;
  int seqs;
  int rows;
  int logit_rows;
  int max_length;
  int blocks;
};

// What a drafter gets: one round's trees, each with only its root.
struct Proposal {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<DraftControl> control;
  TreeBounds bounds;
  const Caches& caches;  // the target's
};

// One round after verification.
struct Observation {
  Sequences sequences;
  Batch batch;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<Outcome> outcomes;
};

// make_batch() allocates a batch for a drafter's own passes, and part_of() is the part that one pass uses.
inline Batch make_batch(Arena& arena, int seqs, int rows) {
  return {.runs = arena.span<SequenceRows>(seqs),
          .rows = arena.span<Row>(rows),
          .near_cells = arena.table<int>(rows, kNearKeys)};
}
inline Batch part_of(const Batch& batch, const Sequences& sequences, int seqs, int rows) {
  return {.runs = batch.runs.first(seqs),
          .rows = batch.rows.first(rows),
          .near_cells = batch.near_cells,
          .blocks = sequences.blocks,
          .images = sequences.images};
}

// Proposes draft tokens. Nothing that a drafter does can change a request's output, only its speed. The ops
// that it enqueues may be captured in a graph, and so may depend only on the sizes that it is given.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual AuxHiddenStates aux_hidden_states() const { return {}; }  // those of the target that it needs
  virtual std::size_t bytes() const { return 0; }                   // of its KV and activations

  virtual std::vector<CacheRegion> regions() const { return {}; }  // its KV that the prefix cache shares

  // Called when a request with these tokens takes `slot`.
  virtual void admit(int /*slot*/, std::span<const Token> /*tokens*/, const Sampling& /*sampling*/,
                     const TreeShape& /*shape*/) {}

  // For a drafter that reads tokens only when it drafts: prefills about `tokens` of those that were accepted
  // while it was off. It is never captured in a graph.
  virtual void catch_up(const Proposal& /*proposal*/, int /*tokens*/) {}

  // If true, propose() may wait for the device, and is never captured.
  virtual bool runs_on_host() const { return false; }

  // Enqueues ops that grow the trees.
  virtual DraftWork propose(const Proposal& proposal) = 0;

  // Joins the collectives of its MoE layer with an empty batch, so that other replicas do not block.
  virtual void forward_idle() {}

  // Called after every round, also those without drafts, to keep the drafter's KV in step.
  virtual void observe(const Observation& /*observation*/) {}

  // Observing reads the drafter's weights, so several rounds without drafts are best observed together. If a
  // drafter can do that, postpone() takes the place of observe(), and settle() catches up. Neither is
  // captured.
  virtual bool can_postpone() const { return false; }
  virtual void postpone(const Observation& /*observation*/) {}
  virtual void settle() {}
};

}  // namespace forerun
