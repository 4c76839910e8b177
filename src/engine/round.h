#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>

#include "backend/arena.h"
#include "draft/drafter.h"
#include "model/model.h"
#include "schedule/plan.h"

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
  Batch batch;
  DeviceSpan<BatchTotals> totals;
  KvCache cache;
  DeviceSpan<Pick> picks;
  void* pick_scratch;
  DeviceSpan<Outcome> outcomes;
};

// Turns plans into ops: draft, forward and finish, back to back, with nothing read back between them.
class Rounds {
 public:
  static constexpr int kMaxInFlight = 2;

  // `drafter` may be null.
  Rounds(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens, Drafter* drafter);

  void enqueue(const StepPlan& plan);
  // Waits for the oldest round in flight. Its outcomes, one for each turn, last until the next enqueue().
  const Outcome* collect();

  int graphs() const { return static_cast<int>(graphs_.size()); }
  // For tests, which must download from it.
  const RoundMemory& memory() const { return memory_; }

 private:
  using GraphKey = std::array<int, 5>;  // the stage, then the sizes that it depends on

  struct Shape {
    int turns;
    int rows;
    int logit_rows;
  };

  // Where a round's outcomes reach the host.
  struct Landing {
    Memory outcomes;
    std::unique_ptr<Fence> arrived;
  };

  void apply(const StepPlan& plan, int turns);
  void draft(int turns, TreeBounds bounds);
  void forward(Shape shape);
  void finish(Shape shape);
  Batch batch_of(Shape shape) const;

  template <class Enqueue>
  void replay(GraphKey key, Enqueue enqueue_stage);

  const Model& model_;
  Backend& backend_;
  Drafter* drafter_;
  Taps taps_;
  Arena arena_;
  RoundMemory memory_;
  std::map<GraphKey, Graph> graphs_;
  std::array<Landing, kMaxInFlight> landings_;
  std::size_t enqueued_ = 0;
  std::size_t collected_ = 0;
};

}  // namespace forerun
