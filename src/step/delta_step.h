#pragma once

namespace forerun {

// A head of a gated delta net has a matrix S, with a row for each element of a key and a column for each of a
// value. Its columns never meet, so it is kept in strips of so many.
constexpr int kStripCols = 32;
constexpr int kWidestDeltaKey = 128;

// One token for one strip: S *= decay; S += key (rate * (value - key S)); out = query S.
struct DeltaStep {
  const float* query;
  const float* key;
  const float* value;
  const float* factors;  // the decay and the rate
  int key_width;         // even
  int cols;              // of the strip that are in use
  float* out;            // may be null
};

}  // namespace forerun
