#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <stdexcept>

namespace forerun {
namespace {

// With far more threads than cores, many are late or paused, and others run their shares.
TEST(ThreadPool, EveryItemRunsOnceAndNoNumberIsSharedWhenThreadsAreLate) {
  ThreadPool pool(4 * usable_cores() + 1);
  std::mt19937 random(1);
  std::vector<std::atomic<int>> users(pool.size());
  for (int job = 0; job < 3000; ++job) {
    std::vector<int> runs(random() % 40);
    const auto count = static_cast<int>(runs.size());
    pool.for_each(count, [&](int item, int thread) {
      EXPECT_EQ(++users[thread], 1);
      ++runs[item];
      --users[thread];
    });
    pool.split(count, [&](int begin, int end) {
      std::for_each(&runs[begin], runs.data() + end, [](int& own) { ++own; });
    });
    ASSERT_EQ(std::ranges::count(runs, 2), count);
  }
}

TEST(ThreadPool, AnErrorReachesTheCallerAndThePoolGoesOn) {
  ThreadPool pool(3);
  EXPECT_THROW(pool.on_all([](int thread) {
    if (thread == 2) throw std::runtime_error("failed");
  }),
               std::runtime_error);
  std::atomic<int> sum = 0;
  pool.on_all([&](int thread) { sum += thread + 1; });
  EXPECT_EQ(sum, 6);
}

}  // namespace
}  // namespace forerun
