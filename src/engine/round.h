#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>

#include "backend/arena.h"
#include "base/stopwatch.h"
#include "draft/drafter.h"
#include "model/model.h"
#include "schedule/controller.h"

namespace forerun {

RoundSizes sizes_of(const Limits& limits);

// Everything that rounds keep in a back end's memory, sized once.
struct RoundMemory {
  RoundMemory(Arena& arena, const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens);

  Activations activations;
  Sequences sequences;
  DeviceSpan<BlockGrant> grants;
  DeviceSpan<Turn> turns;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<Steering> steering;
  Batch batch;
  DeviceSpan<BatchTotals> totals;
  KvCache cache;
  DeviceSpan<Pick> picks;
  void* pick_scratch;
  DeviceSpan<Outcome> outcomes;
};

// A round, back on the host. It lasts until the next enqueue().
struct RoundResult {
  std::span<const Outcome> outcomes;
  std::span<const DraftTree> trees;  // only for the controller
  RoundTime time;
};

// Turns plans into ops: draft, forward and finish, back to back, with nothing read back between them.
class Rounds {
 public:
  static constexpr int kMaxInFlight = 2;

  // `drafter` and `controller` may be null.
  Rounds(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens, Drafter* drafter,
         const Controller* controller);

  void enqueue(const StepPlan& plan);
  // Waits for the oldest round in flight.
  RoundResult collect();

  int graphs() const { return static_cast<int>(graphs_.size()); }
  // For tests, which must download from it.
  const RoundMemory& memory() const { return memory_; }

 private:
  using GraphKey = std::array<int, 6>;  // the stage, then the sizes that it depends on

  struct Shape {
    int turns;
    int rows;
    int logit_rows;
  };

  // Where a round's outcomes reach the host.
  struct Landing {
    Memory outcomes;
    Memory trees;
    std::unique_ptr<Fence> arrived;
    RoundResult result;
  };

  void apply(const StepPlan& plan, int turns);
  void steer(int draft_rows);
  Proposal proposal_for(int turns, TreeBounds bounds) const;
  DraftWork draft(int turns, TreeBounds bounds);
  void size_runs(int turns, TreeBounds bounds);
  RoundTime replay_round(const StepPlan& plan);
  RoundTime run_round(const StepPlan& plan);
  void forward(Shape shape);
  void finish(Shape shape);
  Batch batch_of(Shape shape) const;

  template <class Enqueue>
  void replay(GraphKey key, Enqueue enqueue_stage);

  const Model& model_;
  Backend& backend_;
  Drafter* drafter_;
  const Controller* controller_;
  Taps taps_;
  Arena arena_;
  RoundMemory memory_;
  std::map<GraphKey, Graph> graphs_;
  std::array<Landing, kMaxInFlight> landings_;
  std::size_t enqueued_ = 0;
  std::size_t collected_ = 0;
  // On a queued back end, a round's time is that between its arrival and the one before.
  Stopwatch since_arrival_;
  std::size_t first_typical_ = 1;  // the rounds before it waited for the host
};

}  // namespace forerun
