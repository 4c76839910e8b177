#pragma once

#include <cmath>

#include "base/bf16.h"
#include "base/views.h"

// Arithmetic that several portable ops share.
namespace forerun {

HOST_DEVICE inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
// The exact GELU, x (1 + erf(x / sqrt 2)) / 2. Formula 7.1.28 of Abramowitz and Stegun gives erf within 3e-7,
// as 1 - p^-16 for a polynomial p. Unlike erff(), it can be vectorised.
HOST_DEVICE inline float gelu(float x) {
  const float size = fabsf(x);
  const float z = size * 0.70710678F;
  float p = z * (z * (z * 0.0000430638F + 0.0002765672F) + 0.0001520143F) + 0.0092705272F;
  p = z * (z * (z * p + 0.0422820123F) + 0.0705230784F) + 1;
  p *= p;
  p *= p;
  p *= p;
  return 0.5F * (x + size - size / (p * p));
}
HOST_DEVICE inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// 1 / sqrt(mean((values - mean)^2) + epsilon): the factor of an RMSNorm, or with a mean of a LayerNorm.
HOST_DEVICE float inverse_rms(auto& team, const float* values, int count, float mean, float epsilon) {
  float squares = 0;
  for (int i = team.rank(); i < count; i += team.size()) squares += (values[i] - mean) * (values[i] - mean);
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
