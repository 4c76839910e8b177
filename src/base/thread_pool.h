#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace forerun {

// The cores that this process may use at once: its affinity mask, less hyperthreads, within its CPU quota.
int usable_cores();

// Threads that spin between jobs, since a decoding step hands out hundreds that take microseconds each.
// They go to sleep when no job comes for a few milliseconds.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return size_; }

  // Calls work(thread) on every thread, the caller being thread 0, and rethrows the first exception.
  template <class Work>
  void on_all(const Work& work) {
    run(&work, [](const void* job, int thread) { (*static_cast<const Work*>(job))(thread); });
  }

  // Calls work(begin, end) with one contiguous share of [0, count) on each thread.
  template <class Work>
  void split(int count, const Work& work) {
    if (count == 1) return work(0, 1);
    on_all([&](int thread) {
      if (edge(count, thread) < edge(count, thread + 1)) work(edge(count, thread), edge(count, thread + 1));
    });
  }

  // Calls work(item, thread) for each item of [0, count). A thread takes its own contiguous share in order,
  // and then helps the others, since cores differ in speed and some are shared.
  template <class Work>
  void share(int count, const Work& work) {
    if (count == 1) return work(0, 0);
    for (int thread = 0; thread < size_; ++thread)
      cursors_[thread].next.store(edge(count, thread), std::memory_order_relaxed);
    on_all([&](int thread) {
      for (int helped = 0; helped < size_ && helped <= kMaxHelped; ++helped) {
        const int owner = (thread + helped) % size_;
        const int end = edge(count, owner + 1);
        const auto take = [&] { return cursors_[owner].next.fetch_add(1, std::memory_order_relaxed); };
        for (int item = take(); item < end; item = take()) work(item, thread);
      }
    });
  }

 private:
  using Call = void (*)(const void* job, int thread);

  static constexpr int kMaxHelped = 3;  // each look at another's share costs a cache miss

  struct alignas(64) Cursor {
    std::atomic<int> next;
  };

  int edge(int count, int thread) const { return static_cast<int>(std::int64_t{count} * thread / size_); }
  void run(const void* job, Call call);
  void serve(int thread);
  void do_share(int thread);
  void stop();

  int size_;
  std::vector<Cursor> cursors_;
  std::vector<std::thread> workers_;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  alignas(64) std::atomic<std::uint32_t> generation_ = 0;
  const void* job_ = nullptr;
  Call call_ = nullptr;  // null tells the workers to end
  alignas(64) std::atomic<int> busy_ = 0;
};

}  // namespace forerun
