#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "forerun/engine.h"

namespace forerun::server {

using Ticket = std::int64_t;

struct RoundReport {
  std::vector<Update> updates;  // their ids are tickets
  EngineLoad load;
  std::int64_t rounds = 0;     // since the start
  std::exception_ptr failure;  // of the engine, which runs no more
};

// Runs an engine on a thread of its own. Starts and cancellations take effect before the next round.
class Runner {
 public:
  // `report` is called on that thread.
  Runner(Engine& engine, std::function<void(RoundReport)> report);

  // Choice `i` has the ticket `first + i`.
  void start(Ticket first, PreparedRequest request, int choices);
  void cancel(Ticket ticket);

 private:
  void enqueue(std::function<void()> command);
  void run(const std::stop_token& stop);
  RoundReport step();

  Engine& engine_;
  std::function<void(RoundReport)> report_;
  std::map<Ticket, RequestId> ids_;
  std::map<RequestId, Ticket> tickets_;
  std::int64_t rounds_ = 0;
  std::mutex mutex_;
  std::condition_variable_any has_commands_;
  std::vector<std::function<void()>> commands_;
  std::jthread thread_;
};

}  // namespace forerun::server
