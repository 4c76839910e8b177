#pragma once

namespace forerun {

// A head of a gated delta net has a matrix S, with a row for each element of a key and a column for each of a
// value. Its columns never meet, so it is kept in strips of so many.
constexpr int kStripCols = 32;
constexpr int kWidestDeltaKey = 128;
constexpr int kMaxTaps = 8;

// One token's channels from `first` to `end`, each filtered over time and put through SiLU.
struct Convolution {
  // Its own inputs, then those before it. Null from the first that does not count.
  const float* tokens[kMaxTaps];
  const float* filters;  // a row for each of these
  int channels;
  int first;
  int end;
  float* out;
};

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
