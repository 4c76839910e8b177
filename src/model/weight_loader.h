#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "model/layer.h"
#include "model/tensors.h"

namespace forerun {

// Reads small tensors at once and keeps the matrices for pack_all(), so that every name and shape, and the
// memory, is checked before the long work begins. Tensors go by module: the name without ".weight".
class WeightLoader {
 public:
  struct Part {
    std::string module;
    int outputs;
  };

  WeightLoader(const Layers& layers, Tensors& tensors, Arena& vectors)
      : layers_(layers), tensors_(tensors), vectors_(vectors) {}

  Norm norm(const std::string& module, int size);

  // Linear layers with the same inputs, stacked into one. The inputs are vectors of the given widths side by
  // side, which the result takes each padded like a matrix row.
  WeightSource linear(const std::vector<Part>& parts, const std::vector<int>& inputs, bool biased = false);

  // All of a layer but its attention_norm.
  void layer(const std::string& prefix, const std::vector<int>& attention_inputs, LayerWeights& layer);

  template <class Handle>
  void defer(Handle& handle, WeightSource source) {
    bytes_ += sizeof(Bf16) * source.outputs * source.inputs;
    deferred_.emplace_back(
        [this, &handle, source = std::move(source)] { handle = layers_.backend->pack(source); });
  }

  // Returns the matrices' bytes.
  std::size_t pack_all();

 private:
  const Layers& layers_;
  Tensors& tensors_;
  Arena& vectors_;
  std::vector<std::function<void()>> deferred_;
  std::size_t bytes_ = 0;
};

}  // namespace forerun
