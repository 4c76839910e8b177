#pragma once

#include <memory>
#include <string>

#include "backend/arena.h"
#include "layers/expert_dispatcher.h"
#include "models/config.h"

// A mixture of experts in place of a layer's MLP.
namespace forerun {

class WeightLoader;

struct ExpertMemory {
  ExpertMemory() = default;
  ExpertMemory(Arena& arena, DType activations, const ModelConfig& config, int max_rows, const Ranks* ranks);

  Matrix logits;
  DeviceTable<ExpertChoice> choices;
  DeviceTable<std::uint32_t> standings;
  DeviceSpan<std::uint32_t> counts;
  DeviceSpan<int> starts;
  DeviceSpan<int> sources;
  DeviceSpan<std::uint32_t> touched;
  // With a row for each choice.
  Matrix inputs;
  Matrix inner;
  Matrix results;

  Matrix shared_inner;
  Matrix shared_gate;

  // Among ranks. Rows that come are served in parts of up to `most_served`.
  ExchangeMemory exchange;
  int most_served = 0;
  DeviceTable<ExpertChoice> served_choices;
};

struct ExpertInputs {
  Matrix normed;
  Matrix routed;  // what the router reads
};

class Experts {
 public:
  // `prefix` is that of the layer.
  Experts(WeightLoader& loader, const ModelConfig& config, const std::string& prefix);

  // These two add the routed experts' output to the stream.
  void run(Backend& ops, ExpertInputs inputs, Matrix stream, DeviceSpan<Row> rows,
           const ExpertMemory& memory) const;
  void run_among(Ranks& ranks, Backend& ops, ExpertInputs inputs, Matrix stream, const Batch& batch,
                 const ExpertMemory& memory, const AllReduceScratch& sums) const;

  ExpertFormat format() const;
  bool has_shared() const { return shared_down_ != nullptr; }
  void run_shared(Backend& ops, Matrix normed, const ExpertMemory& memory, Matrix out, Write write) const;

  std::size_t expert_bytes() const { return (gate_up_->bytes + down_->bytes) / held_.count; }
  std::size_t pass_bytes() const;  // for one row

 private:
  RouterTopKOp score(Backend& ops, Matrix normed, DeviceSpan<Row> rows, const ExpertMemory& memory) const;
  void weigh(Backend& ops, int rows, const ExpertMemory& memory) const;
  void serve(Backend& ops, Matrix in, ChoiceRows choices, Matrix out, const ExpertMemory& memory) const;
  void multiply(Backend& ops, const MoeCombineOp& mix, const ExpertMemory& memory) const;

  Routing routing_;
  Slice held_;
  const float* bias_ = nullptr;
  const float* gains_ = nullptr;
  std::unique_ptr<Weight> router_;
  std::unique_ptr<Weight> gate_up_;
  std::unique_ptr<Weight> down_;
  std::unique_ptr<Weight> shared_gate_up_;
  std::unique_ptr<Weight> shared_down_;
  std::unique_ptr<Weight> shared_gate_;
};

}  // namespace forerun
