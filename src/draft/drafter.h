#pragma once

#include <span>

#include "backend/backend.h"
#include "model/model.h"

namespace forerun {

// The most that a round can have.
struct RoundSizes {
  int slots;
  int turns;
  int rows;
  int logit_rows;
  int max_length;
  int blocks;
};

// The trees of one round, planted.
struct Proposal {
  Sequences sequences;
  DeviceSpan<Turn> turns;
  DeviceSpan<DraftTree> trees;
  TreeBounds bounds;
};

// One round, committed.
struct Observation {
  Sequences sequences;
  Batch batch;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<Outcome> outcomes;
};

// Guesses tokens. Nothing that it does can change a request's output, only the time that it takes. What it
// enqueues may be captured in a graph, and so may depend only on the sizes that it is given.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual Taps taps() const { return {}; }

  // A request takes `slot`, with these tokens known.
  virtual void admit(int /*slot*/, std::span<const Token> /*tokens*/, const Sampling& /*sampling*/,
                     const TreeShape& /*shape*/) {}

  // Enqueues ops that grow the trees.
  virtual void propose(const Proposal& proposal) = 0;

  // Follows every round, also those without drafts.
  virtual void observe(const Observation& /*observation*/) {}
};

}  // namespace forerun
