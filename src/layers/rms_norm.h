#pragma once

#include "layers/builder.h"

namespace forerun {

struct NormConfig {
  int size = 0;
  float epsilon = 0;
  float offset = 0;  // is added to the stored scales: Qwen3.5 stores them around 0
};

class RmsNorm {
 public:
  RmsNorm(const Builder& b, const NormConfig& config) : normed_(b.activations("normed", config.size)) {
    b.on_load([this, config, prefix = b.name("")](WeightLoader& loader) {
      std::vector<float> scale = loader.floats(prefix + "weight", config.size);
      for (float& value : scale) value += config.offset;
      norm_ = {loader.upload(scale).data, config.epsilon};
      // Some quantisers give a norm a bias.
      if (loader.tensors().has(prefix + "bias")) norm_.shift = loader.vector(prefix + "bias", config.size);
    });
  }
  RmsNorm(const RmsNorm&) = delete;
  RmsNorm& operator=(const RmsNorm&) = delete;

  // The result can go into a matmul. It lasts until the next norm of the same size.
  Matrix operator()(const Forward& f, Matrix in) const {
    const Matrix out = f[normed_].first(in.rows);
    f.enqueue(RmsNormOp{in, norm_, out});
    return out;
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
