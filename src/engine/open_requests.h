#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/stopwatch.h"
#include "engine/preparation.h"
#include "runtime/engine_core.h"

namespace forerun {

// An engine's unfinished requests. A queued request holds only a pointer to its Preparation, which all its
// choices share. It gets its own tokens, grammar and OutputProcessor when the EngineCore has room for it.
class OpenRequests {
 public:
  explicit OpenRequests(const ModelText& text) : text_(text) {}

  int size() const { return static_cast<int>(queued_.size() + running_.size() + failed_.size()); }
  int queued() const { return static_cast<int>(queued_.size()); }

  RequestId add(std::shared_ptr<const Preparation> prepared, int choice);
  void cancel(RequestId id, EngineCore& core);
  // Moves queued requests into `core`, until that has `most` unfinished ones.
  void feed(EngineCore& core, int most);
  // Converts the report of a step, which began at `start` on clock(), into updates.
  std::vector<Update> take(const StepReport& report, double start, EngineCore& core);
  double clock() const { return clock_.seconds(); }

 private:
  struct Queued {
    std::shared_ptr<const Preparation> prepared;
    int choice;
  };

  void start(RequestId id, const Queued& request, EngineCore& core);
  // Runs `action`. If it runs out of memory, only request `id` fails.
  void or_fail(RequestId id, EngineCore& core, const auto& action);

  const ModelText& text_;
  Stopwatch clock_;
  RequestId next_id_ = 0;
  std::map<RequestId, Queued> queued_;
  std::map<RequestId, OutputProcessor> running_;
  std::vector<RequestId> failed_;  // out of memory, and not yet reported
};

}  // namespace forerun
