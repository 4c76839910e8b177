#pragma once

#include "schedule/cost_model.h"

namespace forerun {

// Sizes prefill chunks by time. A decoding request gets its next tokens only when the round ends, so a chunk
// must not make the round long. The sizer reads no clock: learn() gives it each round's duration.
class ChunkSizer {
 public:
  ChunkSizer(const CostHints& hints, int most_rows) : costs_(hints, {}), most_rows_(most_rows) {}

  // The prefill rows for a round that also does `decoding`, if the prompt has `cached` tokens in its KV
  // cache.
  int rows(const ForwardWork& decoding, int cached) const;
  void learn(const ForwardWork& work, double seconds);

 private:
  CostModel costs_;  // of rounds with prefill
  int most_rows_;
};

}  // namespace forerun
