#pragma once

#include <utility>

#include "base/notices.h"
#include "runtime/engine_core.h"

namespace forerun {

// Warns once if a neural drafter is right far less often than it predicts, or is hardly ever used. Neither
// changes the output, so nothing else would reveal it.
class DrafterWatch {
 public:
  // `is_named`: the user chose the drafter. One that `auto` chose may go unused without a warning.
  DrafterWatch(Notify notify, bool is_named) : notify_(std::move(notify)), is_named_(is_named) {}

  void add(const std::vector<Progress>& round);

 private:
  Notify notify_;
  bool is_named_;
  std::int64_t seqs_ = 0;     // rounds, summed over the requests
  std::int64_t drafts_ = 0;   // those in which the neural drafter ran
  int judged_ = 0;            // a sample of those, over which hits are counted
  int hits_ = 0;              // the next token was among the drafts at depth 1
  double expected_hits_ = 0;  // by the drafter's own probabilities
};

}  // namespace forerun
