#pragma once

#include <utility>

#include "base/notices.h"
#include "engine/generator.h"

namespace forerun {

// Tells, once, of a neural drafter that is hardly ever right or hardly ever used. Either leaves the text
// right, so nothing else would show it.
class DrafterWatch {
 public:
  // That `auto` has chosen a drafter is no promise to use it.
  DrafterWatch(Notify notify, bool is_named) : notify_(std::move(notify)), is_named_(is_named) {}

  void add(const Progress& progress);

 private:
  Notify notify_;
  bool is_named_;
  bool is_done_ = false;
  int rounds_ = 0;
  int guesses_ = 0;
  int hits_ = 0;
};

}  // namespace forerun
