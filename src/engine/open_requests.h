#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/stopwatch.h"
#include "engine/preparation.h"
#include "runtime/engine_core.h"

namespace forerun {

// An engine's unfinished requests. One that waits holds only a pointer to its Preparation, which its fellow
// choices share. It gets its own tokens, grammar and transcript when the generator has room for it.
class OpenRequests {
 public:
  explicit OpenRequests(const ModelText& text) : text_(text) {}

  int size() const { return static_cast<int>(queued_.size() + job_of_.size() + failed_.size()); }
  int queued() const { return static_cast<int>(queued_.size()); }

  RequestId add(std::shared_ptr<const Preparation> prepared, int choice);
  void cancel(RequestId id, EngineCore& core);
  // Hands queued requests to the generator, until it has `most` unfinished jobs.
  void feed(EngineCore& core, int most);
  // Turns a step of the generator, which began at `start` on clock(), into updates.
  std::vector<Update> take(const StepReport& report, double start, EngineCore& core);
  double clock() const { return clock_.seconds(); }

 private:
  struct Queued {
    std::shared_ptr<const Preparation> prepared;
    int choice;
  };
  struct Running {
    RequestId id;
    OutputProcessor output;
  };

  void start(RequestId id, const Queued& request, EngineCore& core);
  // Runs `action`. If that finds no memory, the request fails, and no other.
  template <class Action>
  void or_fail(RequestId id, EngineCore& core, const Action& action);

  const ModelText& text_;
  Stopwatch clock_;
  RequestId next_id_ = 0;
  std::map<RequestId, Queued> queued_;
  std::map<RequestId, JobId> job_of_;
  std::map<JobId, Running> running_;
  std::vector<RequestId> failed_;  // and not yet told
};

}  // namespace forerun
