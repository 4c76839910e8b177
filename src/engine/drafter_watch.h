#pragma once

#include <utility>

#include "base/notices.h"
#include "runtime/engine_core.h"

namespace forerun {

// Tells, once, of a neural drafter that is right far less often than it should be, or is hardly ever used.
// Either leaves the text right, so nothing else would show it.
class DrafterWatch {
 public:
  // That `auto` has chosen a drafter is no promise to use it.
  DrafterWatch(Notify notify, bool is_named) : notify_(std::move(notify)), is_named_(is_named) {}

  void add(const std::vector<Progress>& round);

 private:
  Notify notify_;
  bool is_named_;
  std::int64_t seqs_ = 0;
  std::int64_t guesses_ = 0;
  int told_ = 0;  // the guesses that count
  int hits_ = 0;
  double expected_hits_ = 0;  // by the drafter's own probabilities
};

}  // namespace forerun
