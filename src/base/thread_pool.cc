#include "base/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "base/cgroup.h"
#include "base/option_error.h"
#include "base/stopwatch.h"

namespace forerun {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// Detects that other programs are taking a worker's core, by comparing its CPU time with the wall time over
// windows in which it never slept.
class CoreWatch {
 public:
  void restart() {
    start_ = Clock::now();
    cpu_start_ = thread_cpu_time();
    jobs_ = 0;
  }

  // Call after each job. Returns how long to pause: zero, or a time that doubles while the core is contended.
  milliseconds after_job() {
    ++jobs_;
    const Clock::duration passed = Clock::now() - start_;
    if (passed < kWindow) return {};
    const Clock::duration used = thread_cpu_time() - cpu_start_;
    // Jobs as long as a time slice lose little to a stall.
    const bool is_contended = used < passed * 7 / 10 && used < jobs_ * milliseconds(2);
    pause_ = is_contended ? std::clamp(2 * pause_, kWindow, kLongestPause) : pause_ / 4;
    restart();
    return is_contended ? pause_ : milliseconds();
  }

 private:
  static constexpr milliseconds kWindow{24};  // several of the OS scheduler's time slices
  static constexpr milliseconds kLongestPause{800};

  Clock::time_point start_ = Clock::now();
  Clock::duration cpu_start_ = thread_cpu_time();
  int jobs_ = 0;
  milliseconds pause_{};
};

}  // namespace

void relax(int attempt) {
  if (attempt > 512) return std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int usable_cores() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<int> cores;  // physical cores, each identified by its first hyperthread
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream siblings("/sys/devices/system/cpu/cpu" + std::to_string(cpu) +
                           "/topology/thread_siblings_list");
    int first = 0;
    cores.insert(siblings >> first ? first : cpu);
  }
  const std::size_t count = std::min(cores.size(), cgroup_cores().value_or(cores.size()));
  return std::max(static_cast<int>(count), 1);
}

ThreadPool::ThreadPool(int threads) : size_(threads), cursors_(threads), claims_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    throw OptionError("cannot start " + std::to_string(threads) + " threads (" + error.what() +
                      "); lower --threads");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = true;
  }
  stopped_.notify_all();
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const void* job, Call call) {
  constexpr int kSpinsBeforeStealing = 256;  // enough for every running worker to claim its share
  job_ = job;
  call_ = call;
  unfinished_.store(size_ - 1, std::memory_order_relaxed);
  const std::uint32_t generation = ++generation_;
  generation_.notify_all();
  take_share(0, generation);
  const int steal_at = paused_workers_.load(std::memory_order_relaxed) > 0 ? 0 : kSpinsBeforeStealing;
  for (int attempt = 0; unfinished_.load(std::memory_order_acquire) != 0; ++attempt)
    attempt == steal_at ? take_late_shares(0, generation) : relax(attempt);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::serve(int thread) {
  CoreWatch watch;
  for (std::uint32_t seen = 0;;) {
    const auto sleep_at = Clock::now() + milliseconds(3);
    for (int attempt = 0; generation_.load(std::memory_order_acquire) == seen; ++attempt) {
      relax(attempt);
      if (attempt % 64 < 63 || Clock::now() < sleep_at || generation_.load() != seen) continue;
      generation_.wait(seen);
      watch.restart();
    }
    seen = generation_.load(std::memory_order_acquire);
    if (is_stopped_) return;
    take_share(thread, seen);
    if (paused_workers_.load(std::memory_order_relaxed) > 0) take_late_shares(thread, seen);
    if (const milliseconds pause = watch.after_job(); pause > milliseconds()) {
      pause_for(pause);
      watch.restart();
    }
  }
}

// Each share of a job is claimed exactly once, so a thread that arrives after the job has ended runs nothing.
void ThreadPool::take_share(int thread, std::uint32_t generation) {
  std::uint32_t before = generation - 1;
  std::atomic<std::uint32_t>& claim = claims_[thread].generation;
  if (claim.load(std::memory_order_relaxed) != before || !claim.compare_exchange_strong(before, generation))
    return;
  try {
    call_(job_, thread);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!error_) error_ = std::current_exception();
  }
  if (thread > 0) unfinished_.fetch_sub(1, std::memory_order_release);
}

void ThreadPool::take_late_shares(int after, std::uint32_t generation) {
  for (int i = 1; i < size_; ++i) {
    if (const int thread = (after + i) % size_; thread > 0) take_share(thread, generation);
  }
}

void ThreadPool::pause_for(milliseconds time) {
  ++paused_workers_;
  std::unique_lock lock(mutex_);
  stopped_.wait_for(lock, time, [this] { return is_stopped_.load(); });
  --paused_workers_;
}

}  // namespace forerun
