#pragma once

#include <functional>
#include <optional>
#include <random>
#include <vector>

#include "schedule/scheduler.h"

namespace forerun {

// The true cost of a round, in units of a plain decode step. The controller sees only `hints`.
struct Machine {
  CostHints hints;
  int free_rows;
  double cheap_row;
  double costly_row;
  double score = 0;   // attention, per row and token of context
  double expert = 0;  // per activated expert
};

// A simulated neural drafter. It drafts a chain, with a second choice at each level.
struct SimulatedDrafter {
  double level = 0.05;   // the cost of drafting one level
  float claimed = 0.7F;  // the probability that it reports for a first choice
  // The true acceptance rate of a first choice, by request and round.
  std::function<float(RequestId, int)> chance = [](RequestId, int) { return 0.7F; };
  bool is_lookup = false;  // instead drafts one token at no cost, and reports its true rate
};

// Runs the scheduler and the controller against a simulated device, on a simulated clock with noise.
class Simulation {
 public:
  // Without `nodes`, the controller sizes the trees.
  Simulation(const Machine& machine, SimulatedDrafter drafter, int batch, std::optional<int> nodes = {},
             int context = 256);

  void add_request(int context = 256);

  // Returns the throughput, in tokens per plain step.
  double run(int rounds);

  std::vector<int> drafts;  // by request, in the last run
  std::vector<int> neural_rounds;

 private:
  DraftWork grow(const StepPlan& plan, std::vector<DraftTree>& trees) const;
  Outcome verify(RequestId id, const DraftTree& tree);
  double cost(const StepPlan& plan, RoundTime& time);

  Machine machine_;
  SimulatedDrafter drafter_;
  Limits limits_;
  std::optional<Controller> controller_;
  Scheduler scheduler_;
  RequestId next_id_ = 0;
  std::mt19937 random_{1};
  int round_ = 0;
};

}  // namespace forerun
