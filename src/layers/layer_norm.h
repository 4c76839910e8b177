#pragma once

#include "layers/rms_norm.h"

namespace forerun {

// A LayerNorm that works in place, since BERT norms the residual stream itself.
class LayerNorm {
 public:
  LayerNorm(const Builder& b, const NormConfig& config) : normed_(b.activations("normed", config.size)) {
    b.on_load([this, b, config](WeightLoader& loader) {
      norm_ = {loader.vector(b.name("weight"), config.size), config.epsilon,
               loader.vector(b.name("bias"), config.size)};
    });
  }
  LayerNorm(const LayerNorm&) = delete;
  LayerNorm& operator=(const LayerNorm&) = delete;

  // Norms `residual` in place, and returns it in the type that a matmul reads.
  Matrix operator()(const Forward& f, Matrix residual) const {
    const Matrix normed = f[normed_].first(residual.rows);
    f.enqueue(LayerNormOp{residual, norm_});
    if (normed.type == residual.type) return residual;
    f.enqueue(CopyRowsOp{residual, normed});
    return normed;
  }

 private:
  Norm norm_;
  Scratch<Matrix> normed_;
};

}  // namespace forerun
