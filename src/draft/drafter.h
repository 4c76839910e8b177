#pragma once

#include <span>

#include "backend/backend.h"

namespace forerun {

// Guesses tokens. Nothing that it does can change a request's output, only the time that it takes.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // A request takes `slot`, with these tokens known.
  virtual void admit(int /*slot*/, std::span<const Token> /*tokens*/) {}

  // Enqueues ops that grow the planted trees, one for each turn. They may be captured in a graph.
  virtual void propose(const Sequences& sequences, DeviceSpan<Turn> turns, DeviceSpan<DraftTree> trees) = 0;
};

}  // namespace forerun
