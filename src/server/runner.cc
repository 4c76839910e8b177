#include "server/runner.h"

#include <utility>

namespace forerun::server {

Runner::Runner(Engine& engine, std::function<void(RoundReport)> report)
    : engine_(engine),
      report_(std::move(report)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Runner::start(Ticket first, PreparedRequest request, int choices) {
  enqueue([this, first, choices, request = std::move(request)] {
    for (int choice = 0; choice < choices; ++choice) {
      const RequestId id = engine_.start(request, choice);
      ids_[first + choice] = id;
      tickets_[id] = first + choice;
    }
  });
}

void Runner::cancel(Ticket ticket) {
  enqueue([this, ticket] {
    const auto running = ids_.extract(ticket);
    if (!running) return;
    engine_.cancel(running.mapped());
    tickets_.erase(running.mapped());
  });
}

void Runner::enqueue(std::function<void()> command) {
  const std::scoped_lock lock(mutex_);
  commands_.push_back(std::move(command));
  has_commands_.notify_one();
}

void Runner::run(const std::stop_token& stop) {
  try {
    while (!stop.stop_requested()) {
      report_(step());
      // Hears of a round that is still in flight, or the wait for the next request would count as its time.
      if (engine_.unfinished() == 0) report_(step());
      std::unique_lock lock(mutex_);
      has_commands_.wait(lock, stop, [&] { return !commands_.empty() || engine_.unfinished() > 0; });
      const auto commands = std::exchange(commands_, {});
      lock.unlock();
      for (const auto& command : commands) command();
    }
  } catch (...) {
    report_({.failure = std::current_exception()});
  }
}

RoundReport Runner::step() {
  RoundReport report;
  rounds_ += engine_.unfinished() > 0 ? 1 : 0;
  report.updates = engine_.step();
  for (Update& update : report.updates) {
    const RequestId id = std::exchange(update.id, tickets_.at(update.id));
    if (!update.completion) continue;
    update.completion->prompt_token_ids = std::vector<Token>();  // answers have the PreparedRequest's
    tickets_.erase(id);
    ids_.erase(update.id);
  }
  report.load = engine_.load();
  report.rounds = rounds_;
  return report;
}

}  // namespace forerun::server
