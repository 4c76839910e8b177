#include "schedule/scheduler.h"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

namespace forerun {
namespace {

TokenizedRequest request_of(int prompt_length, int max_length) {
  return {std::vector<Token>(prompt_length), prompt_length, max_length};
}

// A fake device. It accepts any number of drafts, and checks that no two slots write to the same KV cell.
class Device {
 public:
  explicit Device(const Limits& limits) : limits_(limits), slots_(limits.max_batch), owners_(limits.blocks) {}

  std::vector<Outcome> run(const StepPlan& plan, std::mt19937& random) {
    for (const auto& [id, slot, request, cached, snapshot, snapshot_points] : plan.admissions)
      slots_.at(slot) = {static_cast<int>(request->tokens.size()), cached, request->max_length};
    for (const BlockGrant& grant : plan.grants) {
      EXPECT_EQ(grant.index, std::ssize(slots_[grant.slot].blocks));
      EXPECT_LT(grant.index, limits_.blocks_per_sequence());
      slots_[grant.slot].blocks.push_back(grant.block);
      owners_.at(grant.block) = grant.slot;
    }
    int tree_rows = 0;
    std::vector<Outcome> outcomes;
    for (const SequencePlan& seq : plan.seqs) {
      tree_rows += seq.prefill_rows > 0 ? 0 : seq.max_nodes;
      outcomes.push_back(run(seq, random));
    }
    EXPECT_LE(tree_rows, limits_.max_tree_rows());
    EXPECT_LE(plan.max_rows - tree_rows, limits_.prefill_chunk);
    return outcomes;
  }

  bool holds(int slot, int block) const { return std::ranges::count(slots_[slot].blocks, block) > 0; }

 private:
  struct Slot {
    int length, cached, max_length;
    bool finished = false;
    std::vector<int> blocks;
  };

  Outcome run(const SequencePlan& seq, std::mt19937& random) {
    Slot& slot = slots_[seq.slot];
    Outcome outcome{};
    if (slot.finished) return outcome;
    EXPECT_GE(std::ssize(slot.blocks) * kBlockTokens,
              slot.cached + (seq.prefill_rows > 0 ? seq.prefill_rows : seq.max_nodes));
    EXPECT_GE(std::ssize(slot.blocks) * kBlockTokens,
              slot.cached + (seq.neural ? limits_.drafts.drafter.scratch_cells : 0));
    for (const int block : slot.blocks) EXPECT_EQ(owners_[block], seq.slot);
    if (seq.prefill_rows > 0) {
      slot.cached += seq.prefill_rows;
      outcome.count = slot.cached == slot.length ? 1 : 0;
    } else {
      EXPECT_EQ(slot.cached, slot.length - 1);
      outcome.count = std::min(1 + static_cast<int>(random() % seq.max_nodes), slot.max_length - slot.length);
      slot.cached += outcome.count;
    }
    slot.length += outcome.count;
    slot.finished = slot.length == slot.max_length;
    outcome.finish = slot.finished ? Finish::kLength : Finish::kNone;
    return outcome;
  }

  Limits limits_;
  std::vector<Slot> slots_;
  std::vector<int> owners_;
};

TEST(Scheduler, EndsEveryRequestUnderAnyPressureWhileARoundIsInFlight) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  int preemptions = 0;
  for (int trial = 0; trial < 150; ++trial) {
    Limits limits{up_to(9), 160, up_to(70), 9 + up_to(30), {up_to(kMaxNodes), up_to(200)}};
    if (trial % 2 == 0)
      limits.drafts.drafter = {.max_depth = 4, .scratch_cells = up_to(kMaxNodes), .usual_depth = 4};
    Scheduler scheduler(limits);
    Device device(limits);
    std::map<RequestId, int> owed;
    for (int i = 0; i < 14; ++i) {
      const int prompt = up_to(100);
      const int output = up_to(60);
      scheduler.add(i, request_of(prompt, prompt + output));
      owed[i] = output;
    }
    std::deque<std::pair<StepPlan, std::vector<Outcome>>> in_flight;
    for (int step = 0; scheduler.unfinished() > 0; ++step) {
      ASSERT_LT(step, 20'000) << trial;
      if (step % 37 == 36) scheduler.cancel(owed.extract(owed.begin()).key());
      const StepPlan plan = scheduler.plan();
      in_flight.emplace_back(plan, device.run(plan, random));
      if (in_flight.size() < 2) continue;
      const auto& [done, outcomes] = in_flight.front();
      for (int seq = 0; seq < std::ssize(outcomes); ++seq) {
        const std::optional<RequestId> id = scheduler.consume(done, seq, outcomes[seq]);
        if (!id) continue;
        owed.at(*id) -= outcomes[seq].count;
        if (owed[*id] == 0) owed.erase(*id);
      }
      in_flight.pop_front();
    }
    ASSERT_TRUE(owed.empty()) << trial;
    ASSERT_EQ(scheduler.free_blocks(), limits.blocks);
    preemptions += scheduler.preemptions();
  }
  EXPECT_GT(preemptions, 20);
}

TEST(Scheduler, BucketsCoverEveryCountAndWasteLittle) {
  for (const auto& [count, size] : {std::pair{1, 1}, {2, 2}, {3, 4}, {5, 8}, {9, 16}, {20, 24}})
    EXPECT_EQ(bucket(count), size);
  for (int count = 1; count < 5000; ++count) {
    ASSERT_TRUE(bucket(count) >= count && bucket(count) < 2 * count + 1);
    ASSERT_EQ(bucket(bucket(count)), bucket(count));
  }
}

TEST(Scheduler, ShrinksDraftsBeforeItPreempts) {
  Scheduler scheduler(
      {.max_batch = 2, .max_length = 48, .prefill_chunk = 64, .blocks = 3, .drafts = {16, 64}});
  scheduler.add(0, request_of(10, 48));
  scheduler.add(1, request_of(10, 48));
  EXPECT_EQ(scheduler.plan().admissions.size(), 2);
  const StepPlan plan = scheduler.plan();
  ASSERT_EQ(plan.seqs.size(), 2);
  EXPECT_EQ(plan.seqs[0].max_nodes, 16);
  EXPECT_EQ(plan.seqs[1].max_nodes, 6);  // what its one block has left
  EXPECT_EQ(scheduler.preemptions(), 0);
}

// A plan without sequences is never run, so a block granted in it would be lost.
TEST(Scheduler, GrantsNoBlockToARequestThatIsHeldBack) {
  Scheduler scheduler({.max_batch = 1, .max_length = 48, .prefill_chunk = 64, .blocks = 4});
  scheduler.add(0, request_of(kBlockTokens, 48));
  scheduler.limit_nodes(0);
  EXPECT_EQ(scheduler.plan().grants.size(), 1);
  EXPECT_EQ(scheduler.plan().grants.size(), 0);
  scheduler.limit_nodes(1);
  EXPECT_EQ(scheduler.plan().grants.size(), 1);
}

TEST(Scheduler, MixesPromptChunksWithDecodingAndPlansNoRoundPastTheEnd) {
  Scheduler scheduler({.max_batch = 2, .max_length = 64, .prefill_chunk = 8, .blocks = 10});
  scheduler.add(0, request_of(3, 5));
  scheduler.add(1, request_of(20, 21));
  const auto prefill_rows = [&] {
    std::vector<int> rows;
    for (const SequencePlan& seq : scheduler.plan().seqs) rows.push_back(seq.prefill_rows);
    return rows;
  };
  EXPECT_EQ(prefill_rows(), (std::vector{3, 5}));
  EXPECT_EQ(prefill_rows(), (std::vector{0, 8}));
  EXPECT_EQ(prefill_rows(), (std::vector{7}));
  EXPECT_EQ(prefill_rows(), std::vector<int>());
}

// The stages commit a round only after later ones have run, so nothing of a request in flight may be given
// away.
TEST(Scheduler, KeepsTheRoundsOfAPipelineApartAndEndsEveryRequest) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  int preemptions = 0;
  for (int trial = 0; trial < 100; ++trial) {
    Limits limits{up_to(9), 160, up_to(70), 9 + up_to(12), {up_to(8), up_to(200)}};
    limits.stages = 1 + up_to(3);
    Scheduler scheduler(limits);
    Device device(limits);
    std::map<RequestId, int> owed;
    for (int i = 0; i < 14; ++i) {
      const int prompt = up_to(100);
      scheduler.add(i, request_of(prompt, prompt + (owed[i] = up_to(60))));
    }
    std::deque<std::pair<StepPlan, std::vector<Outcome>>> stages;
    for (int step = 0; scheduler.unfinished() > 0; ++step) {
      ASSERT_LT(step, 20'000) << trial;
      if (step % 97 == 96 && !owed.empty()) scheduler.cancel(owed.extract(owed.begin()).key());
      const StepPlan plan = scheduler.plan();
      for (const auto& [earlier, outcomes] : stages) {
        for (const SequencePlan& seq : earlier.seqs) {
          ASSERT_EQ(std::ranges::count(plan.admissions, seq.slot, &Admission::slot), 0);
          for (const BlockGrant& grant : plan.grants) ASSERT_FALSE(device.holds(seq.slot, grant.block));
          for (const SequencePlan& later : plan.seqs)
            ASSERT_TRUE(later.slot != seq.slot || later.prefill_rows > 0);
        }
      }
      stages.emplace_back(plan, device.run(plan, random));
      if (std::ssize(stages) < limits.stages) continue;
      const auto& [done, outcomes] = stages.front();
      for (int seq = 0; seq < std::ssize(outcomes); ++seq) {
        const std::optional<RequestId> id = scheduler.consume(done, seq, outcomes[seq]);
        if (!id) continue;
        owed.at(*id) -= outcomes[seq].count;
        if (owed.at(*id) == 0) owed.erase(*id);
      }
      stages.pop_front();
    }
    ASSERT_TRUE(owed.empty()) << trial;
    ASSERT_EQ(scheduler.free_blocks(), limits.blocks);
    preemptions += scheduler.preemptions();
  }
  EXPECT_GT(preemptions, 50);
}

}  // namespace
}  // namespace forerun
