#pragma once

#include <functional>
#include <optional>
#include <random>
#include <vector>

#include "schedule/scheduler.h"

namespace forerun {

// What rounds really cost, in plain steps. The controller is told only the hints.
struct Machine {
  CostHints hints;
  int free_rows;
  double cheap_row;
  double costly_row;
  double score = 0;   // for a row and a token of context
  double expert = 0;  // for each that is touched
};

// A neural drafter that gives a chain, with a second guess at each level.
struct Guesser {
  double level = 0.05;  // its cost
  float claimed = 0.7F;
  // The true chance of a first guess, by request and round.
  std::function<float(RequestId, int)> chance = [](RequestId, int) { return 0.7F; };
  bool is_lookup = false;  // then it has one free guess, and knows its chance
};

// Runs the scheduler and the controller against a made-up device, on a simulated clock with noise.
class Simulation {
 public:
  // Without `nodes`, the controller sizes the trees.
  Simulation(const Machine& machine, Guesser guesser, int batch, std::optional<int> nodes = {},
             int context = 256);

  void add_request(int context = 256);

  // Returns tokens for each unit of time.
  double run(int rounds);

  std::vector<int> drafts;  // by request, in the last run
  std::vector<int> neural_rounds;

 private:
  DraftWork grow(const StepPlan& plan, std::vector<DraftTree>& trees) const;
  Outcome verify(RequestId id, const DraftTree& tree);
  double cost(const StepPlan& plan, RoundTime& time);

  Machine machine_;
  Guesser guesser_;
  Limits limits_;
  std::optional<Controller> controller_;
  Scheduler scheduler_;
  RequestId next_id_ = 0;
  std::mt19937 random_{1};
  int round_ = 0;
};

}  // namespace forerun
