// How the scheduler divides prefill into chunks, on a simulated clock.
#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "schedule/scheduler.h"

namespace forerun {
namespace {

// A round's true seconds. The scheduler sees only `hints`.
struct Hardware {
  CostHints hints;
  int chunk;
  double pass;
  double row;
  double score;  // for each row and token of context
  int large_chunk = chunk;
};

// An 8B model on a GPU, which takes 1.5 s for a prompt of 32,768 tokens, and a 360M model on a CPU.
constexpr Hardware kGpuTimes{{true, 128, 1e-5, 4e-5}, 2048, 3e-3, 22.5e-6, 1.35e-9};
constexpr Hardware kLargeChunks{kGpuTimes.hints, 2048, 3e-3, 22.5e-6, 1.35e-9, 8448};
constexpr Hardware kCpuTimes{{false, 8, 6e-5, 2e-4}, 128, 18e-3, 1e-3, 0.3e-6};

// Runs requests without drafts. A GPU has a round in flight while the next is planned.
class Timeline {
 public:
  explicit Timeline(const Hardware& hardware, bool is_paced = true)
      : hardware_(hardware),
        scheduler_({.max_batch = 8,
                    .max_length = 40'000,
                    .prefill_chunk = is_paced ? hardware.large_chunk : hardware.chunk,
                    .blocks = 10'000,
                    .idle_blocks = 10'000,
                    .chunk_hints = is_paced ? std::optional(hardware.hints) : std::nullopt,
                    .usual_chunk = hardware.chunk}) {}

  // Prompts with the same `first` token share their prefix.
  RequestId add(int length, int tokens, Token first) {
    std::vector<Token> prompt(length);
    std::iota(prompt.begin(), prompt.end(), first);
    scheduler_.add(next_id_, {prompt, length, length + tokens});
    sizes_[next_id_] = {length, tokens};
    return next_id_++;
  }

  void step() {
    in_flight_.push_back(scheduler_.plan());
    if (hardware_.hints.runs_ahead && in_flight_.size() < 2) return;
    const StepPlan plan = std::move(in_flight_.front());
    in_flight_.pop_front();
    for (const Admission& admission : plan.admissions) cached_[admission.slot] = admission.cached;
    double seconds = hardware_.pass;
    for (std::size_t i = 0; i < plan.seqs.size(); ++i) {
      const int rows = std::max(plan.seqs[i].prefill_rows, 1);
      int& cached = cached_[plan.seqs[i].slot];
      seconds += rows * (hardware_.row + hardware_.score * (cached + rows / 2.0));
      cached += rows;
    }
    seconds *= std::uniform_real_distribution(0.95, 1.05)(random_);
    now += seconds;
    scheduler_.learn(plan, {.seconds = seconds});
    for (int i = 0; i < std::ssize(plan.seqs); ++i) {
      const RequestId id = scheduler_.request_of(plan, i).value_or(-1);
      const int past_prompt = cached_[plan.seqs[i].slot] + 1 - sizes_[id].first;
      if (past_prompt > 0) times[id].push_back(now);
      const Finish finish = past_prompt == sizes_[id].second ? Finish::kLength : Finish::kNone;
      scheduler_.consume(plan, i, {.count = past_prompt > 0 ? 1 : 0, .finish = finish});
    }
  }

  // Returns the time from now to the request's first token.
  double wait_for(RequestId id) {
    const double start = now;
    while (times[id].empty()) step();
    return now - start;
  }

  double longest_pause(RequestId id) {
    std::vector<double> gaps(times[id].size());
    std::adjacent_difference(times[id].begin(), times[id].end(), gaps.begin());
    return *std::max_element(gaps.begin() + 1, gaps.end());
  }

  double now = 0;
  std::map<RequestId, std::vector<double>> times;  // of each token

 private:
  Hardware hardware_;
  Scheduler scheduler_;
  std::deque<StepPlan> in_flight_;
  std::map<int, int> cached_;                       // by slot
  std::map<RequestId, std::pair<int, int>> sizes_;  // of the prompt and of the answer
  RequestId next_id_ = 0;
  std::mt19937 random_{1};
};

TEST(Prefill, KeepsAStreamFlowingAndLosesLittleSpeed) {
  for (const auto& [hardware, length, most_pause] :
       {std::tuple{kGpuTimes, 32'768, 0.1}, {kLargeChunks, 32'768, 0.1}, {kCpuTimes, 8000, 0.2}}) {
    std::array<double, 2> pauses{};
    std::array<double, 2> waits{};
    for (const bool is_paced : {false, true}) {
      Timeline timeline(hardware, is_paced);
      const RequestId stream = timeline.add(20, 30'000, 1);
      timeline.wait_for(stream);
      waits[is_paced ? 1 : 0] = timeline.wait_for(timeline.add(length, 1, 2));
      pauses[is_paced ? 1 : 0] = timeline.longest_pause(stream);
    }
    EXPECT_GT(pauses[0], 1.3 * most_pause);
    EXPECT_LT(pauses[1], most_pause);
    EXPECT_LT(waits[1], 1.35 * waits[0]);
  }
}

TEST(Prefill, RecoversFromAFirstRoundThatWasMistimed) {
  for (const double factor : {0.02, 20.0}) {
    ChunkSizer sizer(kLargeChunks.hints, kLargeChunks.chunk, kLargeChunks.large_chunk);
    const ForwardWork stream{1, 20, 20};
    const auto seconds = [&](int rows) {
      return kLargeChunks.pass + rows * (kLargeChunks.row + kLargeChunks.score * rows / 2);
    };
    for (int round = 0; round < 4; ++round) {
      const int rows = sizer.rows(stream, 0);
      sizer.learn(stream.with_chunk(rows, 0), seconds(rows) * (round == 0 ? factor : 1));
    }
    EXPECT_GT(seconds(sizer.rows(stream, 0)), 0.04) << factor;
    EXPECT_LT(seconds(sizer.rows(stream, 0)), 0.1) << factor;
  }
}

TEST(Prefill, TakesWholeChunksWhileNothingDecodes) {
  Timeline paced(kGpuTimes);
  Timeline fixed(kGpuTimes, false);
  EXPECT_EQ(paced.wait_for(paced.add(32'768, 1, 1)), fixed.wait_for(fixed.add(32'768, 1, 1)));
}

TEST(Prefill, TakesLargeChunksOnlyWhileNewRequestsWaitLittle) {
  Timeline large(kLargeChunks);
  Timeline usual(kGpuTimes);
  for (Timeline* timeline : {&large, &usual}) timeline->wait_for(timeline->add(39'000, 1, 1));
  EXPECT_LT(large.wait_for(large.add(16'000, 1, 2)), 0.985 * usual.wait_for(usual.add(16'000, 1, 2)));

  const RequestId long_prompt = large.add(39'000, 1, 3);
  for (int round = 0; round < 5; ++round) large.step();
  EXPECT_LT(large.wait_for(large.add(100, 1, 4)), 0.45);
  EXPECT_TRUE(large.times[long_prompt].empty());
}

TEST(Prefill, LetsShortPromptsOvertakeLongOnes) {
  Timeline timeline(kGpuTimes);
  timeline.wait_for(timeline.add(20'000, 1, 1));
  const RequestId running = timeline.add(32'768, 1, 2);
  const RequestId queued = timeline.add(32'768, 1, 3);
  for (int round = 0; round < 3; ++round) timeline.step();
  EXPECT_LT(timeline.wait_for(timeline.add(300, 1, 4)), 0.2);
  EXPECT_LT(timeline.wait_for(timeline.add(20'300, 1, 1)), 0.2);  // the prefix cache has all but 300 tokens
  EXPECT_TRUE(timeline.times[running].empty());
  timeline.wait_for(queued);
  EXPECT_LT(timeline.times[running][0], timeline.times[queued][0] - 1);
}

TEST(Prefill, GivesALongPromptHalfOfEachChunkAmongEndlessShortOnes) {
  Timeline timeline(kGpuTimes, false);
  const RequestId oldest = timeline.add(32'768, 1, 0);
  int rounds = 0;
  for (; timeline.times[oldest].empty() && rounds < 100; ++rounds) {
    for (int i = 1; i <= 3; ++i) timeline.add(700, 1, 3 * rounds + i);
    timeline.step();
  }
  EXPECT_LE(rounds, 2 * 32'768 / kGpuTimes.chunk + 1);
  EXPECT_FALSE(timeline.times[30].empty());
}

}  // namespace
}  // namespace forerun
