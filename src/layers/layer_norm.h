#pragma once

#include "layers/rms_norm.h"

namespace forerun {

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

  // The result can go into a matmul. The next norm of the same size overwrites it.
  Matrix operator()(const Forward& f, Matrix in) const {
    const Matrix normed = f[normed_].first(in.rows);
    f.enqueue(LayerNormOp{in, norm_, normed});
    return normed;
  }
  void in_place(const Forward& f, Matrix values) const { f.enqueue(LayerNormOp{values, norm_, values}); }
  // Norms `residual` in place, as BERT does, and returns it in the type that a matmul reads.
  Matrix replace(const Forward& f, Matrix residual) const {
    const Matrix normed = f[normed_].first(residual.rows);
    in_place(f, residual);
    if (normed.type == residual.type) return residual;
    f.enqueue(CopyRowsOp{residual, normed});
    return normed;
  }

 private:
  Norm norm_;
  Scratch<Matrix> normed_;
};

}  // namespace forerun
