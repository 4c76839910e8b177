#include "runtime/disk_worker.h"

#include <algorithm>
#include <future>
#include <utility>

#include "base/thread_pool.h"

namespace forerun {

DiskWorker::DiskWorker(const KvFolder& folder)
    : folder_(folder),
      // An SSD reaches its rate only with several reads in flight.
      loader_([this](const std::stop_token& stop) { work(stop, loads_, std::min(usable_cores(), 8)); }),
      writer_([this](const std::stop_token& stop) { work(stop, writes_, 1); }) {}

void DiskWorker::add(const std::vector<Task>& tasks) {
  unfinished_ += tasks.size();
  const std::scoped_lock lock(mutex_);
  for (const Task& task : tasks) (task.job.action == DiskJob::kLoad ? loads_ : writes_).push_back(task);
  changed_.notify_all();
}

DiskWorker::Results DiskWorker::take_results(bool waits) {
  std::unique_lock lock(mutex_);
  if (waits && is_busy())
    changed_.wait_for(lock, std::chrono::milliseconds(10), [this] { return !results_.jobs.empty(); });
  unfinished_ -= results_.jobs.size();
  return std::exchange(results_, {});
}

void DiskWorker::run(Task& task) {
  DiskJob& job = task.job;
  try {
    task.after->wait();
    if (job.action == DiskJob::kWrite) folder_.write(job.kind, job.prefix, task.slot());
    job.has_succeeded = job.action == DiskJob::kLoad    ? folder_.read(job.kind, job.prefix, task.slot())
                        : job.action == DiskJob::kTouch ? folder_.touch(job.kind, job.prefix)
                                                        : true;
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    results_.error = error.what();
  }
}

void DiskWorker::work(const std::stop_token& stop, std::deque<Task>& queue, int threads) {
  constexpr std::ptrdiff_t kTasksOfThread = 32;
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !queue.empty(); }) && !stop.stop_requested()) {
    const auto end = queue.begin() + std::min(std::ssize(queue), kTasksOfThread * threads);
    std::vector<Task> batch(queue.begin(), end);
    queue.erase(queue.begin(), end);
    lock.unlock();
    const auto run_share = [&](int thread) {
      for (std::size_t i = thread; i < batch.size(); i += threads) run(batch[i]);
    };
    std::vector<std::future<void>> others;
    for (int thread = 1; thread < threads; ++thread) others.push_back(std::async(run_share, thread));
    run_share(0);
    for (const std::future<void>& other : others) other.wait();
    lock.lock();
    for (const Task& task : batch) results_.jobs.push_back(task.job);
    changed_.notify_all();
  }
}

}  // namespace forerun
