#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace forerun {

// The physical cores in this process's affinity mask, capped by its cgroup's CPU quota.
int usable_cores();

// One turn of a busy wait. It spins for the first few microseconds, and then yields, so that more threads
// than cores still make progress.
void relax(int attempt);

// Worker threads that spin between jobs, since a decode step issues hundreds that take microseconds each.
// They go to sleep when no job comes for a few milliseconds.
//
// A job is split into one share per thread. `thread` below is the share's index, and no two calls with the
// same index run at once. If a worker is late, another runs its share. On a busy machine, a worker that is
// descheduled in the middle of a share stalls everyone for a time slice, so such workers pause for a while.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return size_; }

  // Calls work(thread) once for every thread, and rethrows the first exception.
  template <class Work>
  void on_all(const Work& work) {
    run(&work, [](const void* job, int thread) { (*static_cast<const Work*>(job))(thread); });
  }

  // Calls work(begin, end) with one contiguous share of [0, count) on each thread.
  void split(int count, const auto& work) {
    if (count == 1) return work(0, 1);
    on_all([&](int thread) {
      if (edge(count, thread) < edge(count, thread + 1)) work(edge(count, thread), edge(count, thread + 1));
    });
  }

  // Calls work(item, thread) for each item of [0, count). A thread takes its own contiguous share in order,
  // and then steals items from other shares, since cores differ in speed and some are busy.
  void for_each(int count, const auto& work) {
    if (count == 1) return work(0, 0);
    for (int thread = 0; thread < size_; ++thread)
      cursors_[thread].next.store(edge(count, thread), std::memory_order_relaxed);
    on_all([&](int thread) {
      for (int steals = 0; steals < size_ && steals <= kMaxSteals; ++steals) {
        const int owner = (thread + steals) % size_;
        const int end = edge(count, owner + 1);
        const auto take = [&] { return cursors_[owner].next.fetch_add(1, std::memory_order_relaxed); };
        for (int item = take(); item < end; item = take()) work(item, thread);
      }
    });
  }

 private:
  using Call = void (*)(const void* job, int thread);

  static constexpr int kMaxSteals = 3;  // shares to steal from; each try costs a cache miss

  struct alignas(64) Cursor {
    std::atomic<int> next;
  };
  struct alignas(64) Claim {
    std::atomic<std::uint32_t> generation;  // the last job for which this share was claimed
  };

  int edge(int count, int thread) const { return static_cast<int>(std::int64_t{count} * thread / size_); }
  void run(const void* job, Call call);
  void serve(int thread);
  void take_share(int thread, std::uint32_t generation);
  void take_late_shares(int after, std::uint32_t generation);
  void pause_for(std::chrono::milliseconds time);
  void stop();

  int size_;
  std::vector<Cursor> cursors_;
  std::vector<Claim> claims_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  std::exception_ptr error_;
  alignas(64) std::atomic<std::uint32_t> generation_ = 0;
  const void* job_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<int> paused_workers_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;  // shares not yet done, apart from the caller's
};

}  // namespace forerun
