#pragma once

namespace forerun {

// Each head of a Gated DeltaNet has a state matrix S of [key element][value element]. Its columns are
// independent, so it is stored in *strips* of this many columns.
constexpr int kStripCols = 32;
constexpr int kMaxDeltaKeyDim = 128;
constexpr int kMaxTaps = 8;

// The causal conv1d and SiLU of one token, for the channels from `first` to `end`.
struct Convolution {
  // The inputs of this token and earlier ones, newest first. Null past the filter or the sequence's start.
  const float* tokens[kMaxTaps];
  const float* filters;  // [tap][channel]
  int channels;
  int first;
  int end;
  float* out;
};

// The delta rule for one token and one strip: S *= decay; S += key (rate * (value - key S)); out = query S.
struct DeltaStep {
  const float* query;
  const float* key;
  const float* value;
  const float* factors;  // the decay, then the rate (beta)
  int key_width;         // must be even
  int cols;              // the strip's columns that are in use
  float* out;            // may be null
};

}  // namespace forerun
