#pragma once

#include "schedule/cost_model.h"

namespace forerun {

// Sizes prefill chunks by time. A decoding request gets its next tokens only when the round ends, so a chunk
// must not make the round long. The sizer reads no clock: learn() gives it each round's duration.
class ChunkSizer {
 public:
  // A chunk of `usual_rows` keeps the hardware busy. Up to `most_rows`, larger ones still gain a little.
  ChunkSizer(const CostHints& hints, int usual_rows, int most_rows)
      : hints_(hints), costs_(hints, {}), usual_rows_(usual_rows), most_rows_(most_rows) {}

  // The prefill rows for a round that also does `decoding`, if the prompt has `cached` tokens in its KV
  // cache.
  int rows(const ForwardWork& decoding, int cached) const;
  void learn(const ForwardWork& work, double seconds);

 private:
  CostHints hints_;
  CostModel costs_;        // of rounds with prefill
  double last_error_ = 1;  // the last round's time over its prediction
  int usual_rows_;
  int most_rows_;
};

}  // namespace forerun
