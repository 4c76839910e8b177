#pragma once

#include <array>

#include "draft/drafter.h"
#include "draft/eagle_model.h"

namespace forerun {

// Its KV lies under the target's block numbers, so one block table serves both.
struct EagleMemory {
  EagleMemory(Arena& arena, const EagleModel& model, const RoundSizes& sizes);

  int max_tree_rows;
  EagleActivations activations;
  KvCache cache;
  Matrix features;                // the target's taps
  std::array<Matrix, 2> streams;  // the levels of a tree take turns
  Matrix roots;                   // by slot: the output of its last committed row
  Batch batch;
  DeviceSpan<Run> mask_runs;
  DeviceSpan<BatchTotals> totals;
  DeviceSpan<int> sources;
  DeviceSpan<int> root_slots;
  DeviceSpan<TreeShape> shapes;
  DeviceSpan<Growth> growths;
  DeviceTable<Guess> guesses;
};

// Grows trees with an EAGLE model, and keeps its KV in step with the committed tokens.
class EagleDrafter final : public Drafter {
 public:
  // With `with_lookup`, that drafter's branches compete for the same nodes.
  EagleDrafter(const EagleModel& model, const RoundSizes& sizes, bool with_lookup);

  Taps taps() const override { return {model_.config().taps, memory_.features}; }
  void admit(int slot, std::span<const Token> tokens, const Sampling& sampling,
             const TreeShape& shape) override;
  void propose(const Proposal& proposal) override;
  void observe(const Observation& observation) override;

 private:
  void guess(const Sequences& sequences, const Batch& batch, Matrix outputs, DeviceSpan<int> sources);
  void guess_in_parallel(const Proposal& proposal, int steps);
  Batch batch_of(const Sequences& sequences, int turns, int rows) const;

  const EagleModel& model_;
  Backend& backend_;
  Arena arena_;
  EagleMemory memory_;
  bool with_lookup_;
};

}  // namespace forerun
