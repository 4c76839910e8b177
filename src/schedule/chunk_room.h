#pragma once

#include "schedule/scheduler.h"

namespace forerun {

// What is left of a round's prefill chunk while the scheduler divides it.
struct Scheduler::ChunkRoom {
  ForwardWork decoding;  // the round's other work
  int rows;
  int logit_rows;
  int used = 0;
  int used_logit_rows = 0;
  int divisor = 1;                // 2 while half of the chunk is kept for the oldest prompt
  std::vector<PromptTile> tiles;  // that the round's chunks read

  int left() const { return rows / divisor - used; }
  int logit_rows_left() const { return logit_rows / divisor - used_logit_rows; }
  bool is_open() const { return left() > 0 && logit_rows_left() > 0; }
};

}  // namespace forerun
