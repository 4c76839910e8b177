#pragma once

#include <memory>
#include <string>

#include "backend/arena.h"
#include "models/config.h"

// A gated delta net in place of a layer's attention.
namespace forerun {

class WeightLoader;

struct DeltaMemory {
  DeltaMemory() = default;
  // Trees may have `entries` rows.
  DeltaMemory(Arena& arena, DType activations, DeltaShape shape, int layers, int max_rows, int entries);

  Matrix projected;  // the raw inputs, and then the output's gates
  Matrix factors;
  Matrix mixed;
  Matrix scanned;
  Matrix gated;
  Matrix pending;
};

class DeltaNet {
 public:
  // `name` is the prefix of its tensors. A shard has `key_heads` of them.
  DeltaNet(WeightLoader& loader, const ModelConfig& config, Slice key_heads, const std::string& name);

  // `layer` counts the recurrent ones.
  void run(Backend& ops, Matrix input, const Batch& batch, const RecurrentCache& cache, int layer,
           const DeltaMemory& memory, Matrix out, Write write) const;

  // Steps every layer's state through the accepted nodes.
  static void commit(Backend& ops, const Batch& batch, const RecurrentCache& cache, const DeltaMemory& memory,
                     DeviceSpan<Outcome> outcomes);

  std::size_t pass_bytes() const { return inputs_->bytes + factors_->bytes + output_->bytes; }

 private:
  std::unique_ptr<Weight> inputs_;
  std::unique_ptr<Weight> factors_;
  std::unique_ptr<Weight> output_;
  const float* filters_;
  const float* decay_logs_;
  const float* decay_biases_;
  Norm norm_;
};

}  // namespace forerun
