#include "engine/engine_loop.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <utility>

#include "base/fail.h"

namespace forerun {

// Exclusive use of the engine, during which the mutex is free for other threads to submit.
class EngineLoop::EngineAccess {
 public:
  EngineAccess(EngineLoop& loop, std::unique_lock<std::mutex> lock) : loop_(loop) {
    loop_.engine_user_ = std::this_thread::get_id();
    lock.unlock();
  }
  EngineAccess(const EngineAccess&) = delete;
  EngineAccess& operator=(const EngineAccess&) = delete;
  ~EngineAccess() {
    const std::scoped_lock lock(loop_.mutex_);
    loop_.engine_user_ = {};
    loop_.changed_.notify_all();
  }

 private:
  EngineLoop& loop_;
};

void EngineLoop::Submission::fail_on_error(const auto& action) {
  try {
    action();
  } catch (const std::exception& error) {
    has_failed = true;
    if (!on_error) throw;
    on_error(error);
  }
}

EngineLoop::Handle EngineLoop::submit(std::vector<Sequence> sequences, Sink sink, ErrorSink on_error) {
  Handle handle = std::make_shared<char>();
  const std::scoped_lock lock(mutex_);
  submissions_.emplace_back(handle, std::move(sequences), std::move(sink), std::move(on_error));
  changed_.notify_all();
  return handle;
}

bool EngineLoop::pump() {
  std::unique_lock lock = lock_unless_reentered();
  if (engine_user_ != std::thread::id{}) {
    changed_.wait_for(lock, std::chrono::milliseconds(100));
    return false;
  }
  const EngineAccess access(*this, std::move(lock));
  remove_ended();
  start_waiting();
  const bool has_requests = engine_.unfinished() > 0;
  for (Update& update : engine_.step()) deliver(std::move(update));
  is_saving_ = engine_.load().is_saving;
  engine_.check_drafter();  // a Python drafter may have caught this thread's Ctrl-C
  return has_requests;
}

bool EngineLoop::wait_for_work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto has_submissions = [this] { return !submissions_.empty(); };
  if (is_saving_) {
    changed_.wait_for(lock, stop, std::chrono::milliseconds(10), has_submissions);
  } else {
    changed_.wait(lock, stop, has_submissions);
  }
  return !stop.stop_requested();
}

int EngineLoop::unfinished() const {
  const std::scoped_lock lock(mutex_);
  int sum = 0;
  for (const Submission& submission : submissions_) sum += submission.unfinished();
  return sum;
}

void EngineLoop::update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) {
  std::unique_lock lock = lock_unless_reentered();
  changed_.wait(lock, [this] {
    if (std::ranges::any_of(submissions_, &Submission::unfinished))
      fail("weights cannot change while requests are unfinished; finish or close all streams first");
    return engine_user_ == std::thread::id{};
  });
  const EngineAccess access(*this, std::move(lock));
  remove_ended();
  engine_.update_weights(std::move(tensors), owner);
}

std::unique_lock<std::mutex> EngineLoop::lock_unless_reentered() {
  std::unique_lock lock(mutex_);
  if (engine_user_ == std::this_thread::get_id()) fail("a drafter cannot use the engine that it drafts for");
  return lock;
}

void EngineLoop::remove_ended() {
  std::list<Submission> ended;  // their sinks are destroyed without the lock
  std::unique_lock lock(mutex_);
  for (auto next = submissions_.begin(); next != submissions_.end();) {
    const auto submission = next++;
    if (submission->unfinished() == 0) ended.splice(ended.end(), submissions_, submission);
  }
  lock.unlock();
  for (const Submission& submission : ended) {
    for (const RequestId id : submission.started) {
      if (routes_.erase(id) > 0) engine_.cancel(id);
    }
  }
}

// The engine's own queue is first come, first served, so kFairShare keeps it short and chooses here.
void EngineLoop::start_waiting() {
  std::deque<Submission*> waiting;
  std::unique_lock lock(mutex_);
  for (Submission& submission : submissions_) {
    if (submission.has_unstarted()) waiting.push_back(&submission);
  }
  lock.unlock();
  const bool is_fair = policy_ == Policy::kFairShare;
  // A pooling model needs only its next batch. Counting texts would queue minutes of work if they are long.
  const auto has_room = [&] {
    return engine_.info().task == Task::kGenerate ? engine_.unfinished() < backlog()
                                                  : engine_.load().waiting == 0;
  };
  while (!waiting.empty() && (!is_fair || has_room())) {
    const auto next =
        is_fair ? std::ranges::min_element(waiting, {}, &Submission::in_engine) : waiting.begin();
    Submission& submission = **next;
    submission.fail_on_error([&] {
      const auto index = static_cast<int>(submission.started.size());
      const auto& [request, choice] = submission.sequences[index];
      submission.started.push_back(engine_.start(request, choice));
      routes_[submission.started.back()] = {&submission, index};
    });
    if (!submission.has_unstarted()) waiting.erase(next);
  }
}

void EngineLoop::deliver(Update update) {
  const auto found = routes_.find(update.id);
  if (found == routes_.end()) return engine_.cancel(update.id);  // storing its route ran out of memory
  const Route route = found->second;
  if (update.completion) {
    routes_.erase(found);
    ++route.submission->finished;
  }
  if (!route.submission->is_cancelled())
    route.submission->fail_on_error([&] { route.submission->sink(route.index, std::move(update)); });
}

std::vector<EngineLoop::Sequence> EngineLoop::choices_of(std::span<const PreparedRequest> requests,
                                                         int choices) {
  std::vector<Sequence> sequences;
  for (const PreparedRequest& request : requests) {
    for (int choice = 0; choice < choices; ++choice) sequences.emplace_back(request, choice);
  }
  return sequences;
}

}  // namespace forerun
