#include "base/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "base/cgroup.h"
#include "forerun/error.h"

namespace forerun {
namespace {

// Spins for a few microseconds, then yields, so that more threads than cores still make progress.
void relax(int attempt) {
  if (attempt > 512) return std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<int> cores;  // each by its first hyperthread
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

ThreadPool::ThreadPool(int threads) : size_(threads), cursors_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    throw Error("cannot start " + std::to_string(threads) + " threads (" + error.what() +
                "); lower --threads");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  call_ = nullptr;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const void* job, Call call) {
  job_ = job;
  call_ = call;
  busy_.store(size_ - 1, std::memory_order_relaxed);
  ++generation_;
  generation_.notify_all();
  do_share(0);
  for (int attempt = 0; busy_.load(std::memory_order_acquire) != 0; ++attempt) relax(attempt);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::serve(int thread) {
  using Clock = std::chrono::steady_clock;
  for (std::uint32_t seen = 0;; ++seen) {
    const auto bedtime = Clock::now() + std::chrono::milliseconds(3);
    for (int attempt = 0; generation_.load(std::memory_order_acquire) == seen; ++attempt) {
      relax(attempt);
      if (attempt % 64 == 63 && Clock::now() > bedtime) generation_.wait(seen);
    }
    if (call_ == nullptr) return;
    do_share(thread);
    busy_.fetch_sub(1, std::memory_order_release);
  }
}

void ThreadPool::do_share(int thread) {
  try {
    call_(job_, thread);
  } catch (...) {
    const std::scoped_lock lock(error_mutex_);
    if (!error_) error_ = std::current_exception();
  }
}

}  // namespace forerun
