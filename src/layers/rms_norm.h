#pragma once

#include "layers/builder.h"

namespace forerun {

struct NormConfig {
  int size = 0;
  float epsilon = 0;
  float offset = 0;  // is added to the stored scales: Qwen3.5 stores them around 0
};

// Reads the norm whose tensors' names begin with `prefix`. Some quantisers give a norm a bias.
inline Norm read_norm(WeightLoader& loader, const std::string& prefix, const NormConfig& config) {
  std::vector<float> scale = loader.floats(prefix + "weight", config.size);
  for (float& value : scale) value += config.offset;
  return {loader.upload(scale).data, config.epsilon,
          loader.tensors().has(prefix + "bias") ? loader.vector(prefix + "bias", config.size) : nullptr};
}

class RmsNorm {
 public:
  // Norms with the same size and `buffer` write their results to the same scratch buffer.
  RmsNorm(const Builder& b, const NormConfig& config, std::string_view buffer = "normed")
      : normed_(b.activations(buffer, config.size)) {
    b.on_load([this, b, config](WeightLoader& loader) { norm_ = read_norm(loader, b.name(""), config); });
  }
  RmsNorm(const RmsNorm&) = delete;
  RmsNorm& operator=(const RmsNorm&) = delete;

  // The result can go into a matmul. The next norm with the same buffer overwrites it.
  Matrix operator()(const Forward& f, Matrix in) const { return deferred(f, in).computed(f); }
  // The same, left to the matmul that reads it first.
  LinearInput deferred(const Forward& f, Matrix in) const {
    return RmsNormOp{in, norm_, f[normed_].first(in.rows)};
  }
  void in_place(const Forward& f, Matrix values) const { f.enqueue(RmsNormOp{values, norm_, values}); }

  // For an RmsNormOp with other operands.
  const Norm& weights() const { return norm_; }
  Scratch<Matrix> output() const { return normed_; }

 private:
  Norm norm_;
  Scratch<Matrix> normed_;
};

}  // namespace forerun
