#pragma once

namespace forerun {

// What a gated product makes of its two halves: g * sigmoid(g * (linear + cubic * g^2)) * (value + offset),
// with the gate g at most `limit`, and the value at most that in size. As it stands, this is SwiGLU.
struct Gate {
  float linear = 1;
  float cubic = 0;
  float limit = __builtin_inff();
  float offset = 0;
};

constexpr Gate kGeluGate{1.5957691216F, 0.0713548163F};  // in its form with tanh

}  // namespace forerun
