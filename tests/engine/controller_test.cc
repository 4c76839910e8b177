#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "engine/simulation.h"

namespace forerun {
namespace {

// Cost models as measured with AVX2 and AVX-512, and on an H100 with a large and a small model.
const Machine kNarrowCpu{{false, 4}, 4, 0.05, 0.19};
const Machine kWideCpu{{false, 8}, 8, 0.025, 0.05};
const Machine kGpu{{true, 128}, 64, 0.0044, 0.006};
const Machine kGpuWithASmallModel{{true, 128}, 32, 0.009, 0.016};

const SimulatedDrafter kGood{};
const SimulatedDrafter kCostly{
    .level = 0.3, .claimed = 0.85F, .chance = [](RequestId, int) { return 0.85F; }};
const SimulatedDrafter kBoastful{
    .level = 0.1, .claimed = 0.9F, .chance = [](RequestId, int) { return 0.01F; }};

// Compares the controller with fixed tree sizes. Its first rounds, in which it is still learning, count too.
void expect_near_the_best(const Machine& machine, const SimulatedDrafter& drafter, int batch,
                          int context = 256) {
  const int rounds = batch == 1 ? 600 : batch < 64 ? 200 : 100;
  const auto speed = [&](std::optional<int> nodes) {
    return Simulation(machine, drafter, batch, nodes, context).run(nodes ? rounds / 2 : rounds);
  };
  const double controlled = speed({});
  const auto about = testing::Message() << "batch " << batch << ", rows at " << machine.costly_row
                                        << ", levels at " << drafter.level;
  EXPECT_GE(controlled, 0.97 * speed(1)) << about;
  for (const int nodes : {2, 4, 8})
    EXPECT_GE(controlled, 0.9 * speed(nodes)) << about << ", " << nodes << " nodes";
}

TEST(Controller, IsNeverSlowerAndStaysNearTheBestFixedSize) {
  for (const SimulatedDrafter& drafter : {kGood, kCostly, kBoastful}) {
    for (const int batch : {1, 4, 32}) {
      for (const Machine& machine : {kNarrowCpu, kWideCpu, kGpu, kGpuWithASmallModel})
        expect_near_the_best(machine, drafter, batch);
    }
    for (const int batch : {256, 512}) expect_near_the_best(kGpu, drafter, batch);
  }
}

TEST(Controller, LearnsThatRowsCostMoreInALongContext) {
  Machine machine = kWideCpu;
  machine.score = 1e-4;
  machine.hints.scores = 1e-4;  // an eighth of the true cost
  expect_near_the_best(machine, kGood, 2, 8000);
  expect_near_the_best(machine, kBoastful, 2, 8000);
  Simulation in_short(machine, kGood, 2, {}, 100);
  Simulation in_long(machine, kGood, 2, {}, 8000);
  in_short.run(200);
  in_long.run(200);
  EXPECT_GT(in_short.drafts[0], 2 * in_long.drafts[0]);
}

TEST(Controller, LearnsThatMoreRowsTouchMoreExperts) {
  for (Machine machine : {kWideCpu, kGpu}) {
    Simulation dense(machine, kGood, 1);
    machine.hints.experts = 128;
    machine.hints.top_k = 8;
    machine.hints.expert = 0.03;
    machine.expert = 0.06;
    for (const int batch : {1, 4, 64}) {
      for (const SimulatedDrafter& drafter : {kGood, kBoastful})
        expect_near_the_best(machine, drafter, batch);
    }
    Simulation routed(machine, kGood, 1);
    dense.run(200);
    routed.run(200);
    EXPECT_GT(dense.drafts[0], 2 * routed.drafts[0]);
  }
}

TEST(Controller, PricesARowByTheExpertsThatTheCpuMustReadForIt) {
  Machine machine = kGpu;
  machine.hints = {.runs_ahead = true,
                   .cheap_rows = 128,
                   .experts = 128,
                   .top_k = 8,
                   .expert = 0.1,
                   .skips_padding = true};
  machine.expert = 0.07;
  for (const int batch : {1, 4}) {
    for (const SimulatedDrafter& drafter : {kGood, kCostly, kBoastful})
      expect_near_the_best(machine, drafter, batch);
  }
  // A row costs half a step, so only every third round's draft is worth one.
  const SimulatedDrafter lookup{.chance = [](RequestId, int round) { return round % 3 == 0 ? 0.95F : 0.1F; },
                                .is_lookup = true};
  Simulation simulation(machine, lookup, 1);
  EXPECT_GT(simulation.run(800), 1.05);
  EXPECT_LT(simulation.drafts[0], 300);
}

TEST(Controller, TurnsAFailingDrafterOffAndProbesToComeBack) {
  for (const Machine& machine : {kNarrowCpu, kGpu}) {
    Simulation simulation(
        machine, {.level = 0.1, .chance = [](RequestId, int round) { return round < 400 ? 0.0F : 0.7F; }}, 1);
    simulation.run(200);
    EXPECT_GT(simulation.run(200), 0.97);
    EXPECT_LT(simulation.neural_rounds[0], 25);
    simulation.run(400);
    EXPECT_GT(simulation.run(200), 1.4);
  }
}

TEST(Controller, HearsAHopelessDrafterOftenEnoughToJudgeIt) {
  for (const Machine& machine : {kNarrowCpu, kGpu}) {
    for (const int batch : {1, 16}) {
      Simulation simulation(machine, {.level = 1, .chance = [](RequestId, int) { return 0.0F; }}, batch);
      simulation.run(100 / batch + 10);
      EXPECT_GE(std::reduce(simulation.neural_rounds.begin(), simulation.neural_rounds.end()),
                kDraftsToJudge);
    }
  }
}

TEST(Controller, GivesTheRowsToTheRequestsThatAcceptThem) {
  for (const Machine& machine : {kWideCpu, kGpuWithASmallModel}) {
    Simulation simulation(
        machine, {.level = 0.05, .chance = [](RequestId id, int) { return id % 2 == 0 ? 0.8F : 0.02F; }}, 8);
    simulation.run(100);
    simulation.run(100);
    for (int good = 0; good < 8; good += 2)
      EXPECT_GT(simulation.drafts[good], 4 * simulation.drafts[good + 1]);
  }
}

TEST(Controller, SpendsNoRowsOnASmallGainThatLeavesTheLastRequestAsSlow) {
  const auto drafts = [](bool one_waits) {
    Simulation simulation(
        kNarrowCpu, {.chance = [](RequestId id, int) { return id < 4 ? 0.97F : 0.3F; }, .is_lookup = true},
        32);
    if (one_waits) simulation.add_request();
    simulation.run(100);
    simulation.run(100);
    return std::reduce(simulation.drafts.begin(), simulation.drafts.end());
  };
  EXPECT_GT(drafts(true), 100);
  EXPECT_LT(drafts(false), 10);  // the drafts of two exploratory rounds
}

TEST(CostModel, FindsAStepInTheCostsThroughNoiseAndADriftingPace) {
  const auto truth = [](int rows) { return 0.02 * (1 + 0.02 * rows + 0.2 * std::max(rows - 6, 0)); };
  CostModel costs({false, 4}, {});
  std::mt19937 random(1);
  for (int round = 0; round < 600; ++round) {
    const int rows = 1 + static_cast<int>(random() % 16);
    costs.learn({.seqs = 1, .rows = static_cast<double>(rows)},
                truth(rows) * (round < 300 ? 1 : 1.3) * std::normal_distribution(1.0, 0.05)(random));
  }
  for (const int rows : {1, 4, 6, 8, 16})
    EXPECT_NEAR(costs.predict({.seqs = 1, .rows = static_cast<double>(rows)}) / truth(rows), 1.3, 0.1)
        << rows;
}

}  // namespace
}  // namespace forerun
