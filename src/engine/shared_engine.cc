#include "engine/shared_engine.h"

#include <chrono>
#include <utility>

#include "base/fail.h"

namespace forerun {

class SharedEngine::Turn {
 public:
  Turn(SharedEngine& shared, std::unique_lock<std::mutex>& lock) : shared_(shared), lock_(lock) {
    shared_.worker_ = std::this_thread::get_id();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    if (!lock_) lock_.lock();
    shared_.worker_ = {};
    shared_.turn_ended_.notify_all();
  }

 private:
  SharedEngine& shared_;
  std::unique_lock<std::mutex>& lock_;
};

SharedEngine::CallId SharedEngine::open(std::vector<Order> orders) {
  const std::scoped_lock lock(mutex_);
  calls_[next_call_].orders = std::move(orders);
  return next_call_++;
}

void SharedEngine::close(CallId id) {
  const std::scoped_lock lock(mutex_);
  calls_.erase(id);
}

std::vector<Update> SharedEngine::wait(CallId id) {
  const auto take = [&] {
    const auto call = calls_.find(id);
    if (call == calls_.end()) return std::vector<Update>{};
    if (call->second.failure) std::rethrow_exception(call->second.failure);
    return std::exchange(call->second.updates, {});
  };
  std::unique_lock lock(mutex_);
  refuse_reentry();
  if (std::vector<Update> ready = take(); !ready.empty()) return ready;
  if (worker_ != std::thread::id{}) {
    turn_ended_.wait_for(lock, std::chrono::milliseconds(100));
    return take();
  }

  const Turn turn(*this, lock);
  lock.unlock();
  cancel_closed();
  start_orders();
  std::vector<Update> updates = engine_.unfinished() > 0 ? engine_.step() : std::vector<Update>{};
  lock.lock();
  for (Update& update : updates) {
    const Origin origin = running_.at(update.id);
    if (update.completion) running_.erase(update.id);
    const auto call = calls_.find(origin.call);
    if (call == calls_.end()) continue;
    call->second.finished += update.completion ? 1 : 0;
    update.id = origin.order;
    call->second.updates.push_back(std::move(update));
  }
  engine_.check_drafter();  // it may hold this thread's Ctrl-C
  return take();
}

void SharedEngine::update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) {
  std::unique_lock lock(mutex_);
  refuse_reentry();
  const auto refuse_unfinished = [this] {
    for (const auto& [id, call] : calls_) {
      if (call.finished < call.orders.size())
        fail("weights cannot change while requests are unfinished; finish or close all streams first");
    }
  };
  refuse_unfinished();
  turn_ended_.wait(lock, [this] { return worker_ == std::thread::id{}; });
  refuse_unfinished();
  const Turn turn(*this, lock);
  lock.unlock();
  cancel_closed();
  engine_.update_weights(std::move(tensors), owner);
}

void SharedEngine::refuse_reentry() const {
  if (worker_ == std::this_thread::get_id()) fail("a drafter cannot use the engine that it drafts for");
}

void SharedEngine::cancel_closed() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(running_, [this](const auto& entry) {
    if (calls_.contains(entry.second.call)) return false;
    engine_.cancel(entry.first);
    return true;
  });
}

// Enough wait in the engine to fill every slot that a round frees. The calls take turns, so that a long batch
// does not hold up a short one. A start may tell of a notice, so it runs without the lock.
void SharedEngine::start_orders() {
  while (engine_.unfinished() < 2 * engine_.info().max_batch) {
    std::unique_lock lock(mutex_);
    auto next = calls_.end();
    for (auto call = calls_.begin(); call != calls_.end(); ++call) {
      const auto in_engine = [](const Call& own) { return own.started - own.finished; };
      if (call->second.started == call->second.orders.size() || call->second.failure) continue;
      if (next == calls_.end() || in_engine(call->second) < in_engine(next->second)) next = call;
    }
    if (next == calls_.end()) return;
    const Origin origin{next->first, static_cast<RequestId>(next->second.started)};
    const Order order = next->second.orders[origin.order];
    lock.unlock();
    std::exception_ptr failure;
    try {
      running_[engine_.start(order.request, order.choice)] = origin;
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (const auto call = calls_.find(origin.call); call != calls_.end()) {
      ++call->second.started;
      call->second.failure = failure;
    }
  }
}

}  // namespace forerun
