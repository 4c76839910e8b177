#pragma once

namespace forerun {

// The activation of a gated matmul: g * sigmoid(g * (linear + cubic * g^2)) * (value + offset), where the
// gate g is capped at `limit` and the value is clamped to +-limit. The defaults give SwiGLU.
struct Gate {
  float linear = 1;
  float cubic = 0;
  float limit = __builtin_inff();
  float offset = 0;
};

constexpr Gate kGeluGate{1.5957691216F, 0.0713548163F};  // GeGLU, with the tanh approximation

}  // namespace forerun
