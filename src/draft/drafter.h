#pragma once

#include <span>

#include "backend/backend.h"
#include "models/model.h"
#include "state/draft_profile.h"

namespace forerun {

// The most that a round can have.
struct RoundSizes {
  int slots;
  int seqs;
  int rows;
  int logit_rows;
  int max_length;
  int blocks;
};

// The trees of one round, planted.
struct Proposal {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<DraftControl> control;
  TreeBounds bounds;
  const Caches& caches;  // the target's
};

// One round, committed.
struct Observation {
  Sequences sequences;
  Batch batch;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<Outcome> outcomes;
};

// A batch for a drafter's own passes, and the part that one pass uses.
inline Batch make_batch(Arena& arena, int seqs, int rows) {
  return {.runs = arena.span<SequenceRows>(seqs),
          .rows = arena.span<Row>(rows),
          .near_cells = arena.table<int>(rows, kNearKeys)};
}
inline Batch part_of(const Batch& batch, const Sequences& sequences, int seqs, int rows) {
  return {.runs = batch.runs.first(seqs),
          .rows = batch.rows.first(rows),
          .near_cells = batch.near_cells,
          .blocks = sequences.blocks};
}

// Guesses tokens. Nothing that it does can change a request's output, only the time that it takes. What it
// enqueues may be captured in a graph, and so may depend only on the sizes that it is given.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual AuxHiddenStates taps() const { return {}; }
  virtual std::size_t bytes() const { return 0; }  // of its KV and activations

  // A request takes `slot`, with these tokens known.
  virtual void admit(int /*slot*/, std::span<const Token> /*tokens*/, const Sampling& /*sampling*/,
                     const TreeShape& /*shape*/) {}

  // For a drafter that lags: reads about so many tokens that it has missed. Never captured.
  virtual void catch_up(const Proposal& /*proposal*/, int /*tokens*/) {}

  // Then propose() may wait for the device, and is never captured.
  virtual bool runs_on_host() const { return false; }

  // Enqueues ops that grow the trees.
  virtual DraftWork propose(const Proposal& proposal) = 0;

  // One pass without rows, for a drafter whose experts also serve other replicas.
  virtual void serve_idly() {}

  // Follows every round, also those without drafts.
  virtual void observe(const Observation& /*observation*/) {}

  // Observing reads weights, which rounds without drafts can share. If a drafter can, postpone() takes the
  // place of observe(), and settle() makes up for it. Neither is captured.
  virtual bool can_postpone() const { return false; }
  virtual void postpone(const Observation& /*observation*/) {}
  virtual void settle() {}
};

}  // namespace forerun
