#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/offloader.h"
#include "runtime/kv_folder.h"

namespace forerun {

// Runs the prefix cache's disk jobs in the background. Loads have a thread of their own, since requests wait
// for them. Each of the two threads finishes its jobs in order.
class DiskWorker {
 public:
  struct Task {
    DiskJob job;
    std::function<std::span<std::byte>()> slot;  // it may wait until the slot has memory
    std::shared_ptr<const Spill> after;          // the device uses the slot until then
  };

  struct Results {
    std::vector<DiskJob> jobs;
    std::string error;  // of a write, if one has failed
  };

  // `folder` must outlive it. Its destructor drops the tasks that have not begun.
  explicit DiskWorker(const KvFolder& folder);

  void add(const std::vector<Task>& tasks);
  bool is_busy() const { return unfinished_ > 0; }  // some task is not yet among the results
  // The tasks that have finished since the last call. With `waits`, it waits up to 10 ms for one.
  Results take_results(bool waits);

 private:
  void work(const std::stop_token& stop, std::deque<Task>& queue, int threads);
  void run(Task& task);

  const KvFolder& folder_;
  std::size_t unfinished_ = 0;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Task> loads_;
  std::deque<Task> writes_;  // and touches
  Results results_;
  std::jthread loader_;
  std::jthread writer_;
};

}  // namespace forerun
