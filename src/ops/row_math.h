#pragma once

#include <cmath>

#include "base/bf16.h"
#include "base/views.h"
#include "ops/team.h"

// Arithmetic that several portable ops share.
namespace forerun {

// Approximate on a GPU, where an exact division has a branch that keeps several from overlapping.
HOST_DEVICE inline float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

HOST_DEVICE inline float sigmoid(float x) { return reciprocal(1 + expf(-x)); }
HOST_DEVICE inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Two values that map_range() reads together.
struct TwoFloats {
  float first;
  float second;
};

// 1 / sqrt(mean((values - mean)^2) + epsilon): the factor of an RMSNorm, or with a mean of a LayerNorm.
HOST_DEVICE float inverse_rms(auto& team, const float* values, int count, float mean, float epsilon) {
  float squares = 0;
  map_range(team, 0, count, [&](int i) { return values[i] - mean; }, [&](int, float x) { squares += x * x; });
  return 1 / sqrtf(team.sum(squares) / static_cast<float>(count) + epsilon);
}

HOST_DEVICE inline float load(Matrix matrix, int row, int col) {
  return matrix.type == DType::kF32 ? matrix.row<float>(row)[col] : to_float(matrix.row<Bf16>(row)[col]);
}

HOST_DEVICE inline void store(Matrix matrix, int row, int col, float value) {
  if (matrix.type == DType::kF32) {
    matrix.row<float>(row)[col] = value;
  } else {
    matrix.row<Bf16>(row)[col] = to_bf16(value);
  }
}

}  // namespace forerun
