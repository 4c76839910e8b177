#pragma once

#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "forerun/engine.h"

namespace forerun {

// An engine that any threads may use at once, without a thread of its own. Each has a call with some
// requests, and whichever waits for updates runs the next round for all.
class SharedEngine {
 public:
  using CallId = std::int64_t;

  struct Order {
    PreparedRequest request;
    int choice = 0;
  };

  explicit SharedEngine(const EngineOptions& options) : engine_(options) {}

  const Engine& engine() const { return engine_; }

  CallId open(std::vector<Order> orders);
  // Takes about a round, and may return nothing. An update's id is the index of its order.
  std::vector<Update> wait(CallId id);
  // Cancels what is unfinished.
  void close(CallId id);

  void update_weights(std::vector<NamedTensor> tensors, WeightsOf owner);

 private:
  struct Call {
    std::vector<Order> orders;
    std::size_t started = 0;
    std::size_t finished = 0;
    std::vector<Update> updates;
    std::exception_ptr failure;  // of a start, which another thread may have made
  };
  struct Origin {
    CallId call;
    RequestId order;
  };

  // Has the engine to itself, and the lock at its start and its end.
  class Turn;

  void refuse_reentry() const;
  void cancel_closed();
  void start_orders();

  Engine engine_;
  std::map<RequestId, Origin> running_;  // like the engine, for whoever has the turn

  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::thread::id worker_;
  std::map<CallId, Call> calls_;
  CallId next_call_ = 0;
};

}  // namespace forerun
