#pragma once

#include <memory>
#include <string>

#include "backend/arena.h"
#include "model/config.h"

// A mixture of experts in place of a layer's MLP.
namespace forerun {

class WeightLoader;

struct ExpertMemory {
  ExpertMemory() = default;
  ExpertMemory(Arena& arena, DType activations, const ModelConfig& config, int max_rows);

  Matrix logits;
  DeviceTable<Choice> choices;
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
};

class Experts {
 public:
  // `prefix` is that of the layer.
  Experts(WeightLoader& loader, const ModelConfig& config, const std::string& prefix);

  // Adds their output to the stream.
  void run(Backend& ops, Matrix normed, Matrix stream, DeviceSpan<Row> rows,
           const ExpertMemory& memory) const;

  std::size_t expert_bytes() const { return (gate_up_->bytes + down_->bytes) / routing_.experts; }
  std::size_t pass_bytes() const;  // for one row

 private:
  Routing routing_;
  const float* bias_ = nullptr;
  std::unique_ptr<Weight> router_;
  std::unique_ptr<Weight> gate_up_;
  std::unique_ptr<Weight> down_;
  std::unique_ptr<Weight> shared_gate_up_;
  std::unique_ptr<Weight> shared_down_;
};

}  // namespace forerun
