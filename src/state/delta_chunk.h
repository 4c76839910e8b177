#pragma once

namespace forerun {

// Each head of a Gated DeltaNet has a state matrix S of [key element][value element]. Its columns are
// independent, so it is stored in *strips* of this many columns. The order within a strip is the back end's.
constexpr int kStripCols = 32;
constexpr int kMaxDeltaKeyDim = 128;
constexpr int kMaxDeltaValueDim = 256;
constexpr int kMaxTaps = 8;
constexpr int kDeltaChunk = 16;  // tokens

// The causal conv1d and SiLU of one token, for `count` channels from `first` on.
struct Convolution {
  // The inputs of this token and earlier ones, newest first. Null past the filter or the sequence's start.
  const float* tokens[kMaxTaps];
  const float* filters;  // [tap][channel]
  const float* biases;   // may be null
  int channels;
  int first;
  int count;
  float* out;  // for channel `first`
};

struct DeltaToken {
  const float* query;  // unused without `out`
  const float* key;
  const float* value;
  const float* factors;  // the log of the decay, then the rate (beta)
  float* out;            // may be null
};

// The first tokens of a chunk, for one head. Token by token, the delta rule is
//   S *= decay;  u = rate (v - k S);  S += k^T u;  out = q S.
// With S the state before the chunk, and g_i the product of the decays up to token i, that is the same as
//   u_i   = rate_i (v_i - g_i k_i S - sum over j < i of (g_i / g_j)(k_i . k_j) u_j)
//   out_i = g_i q_i S + sum over j <= i of (g_i / g_j)(q_i . k_j) u_j
// and the chunk is *folded* into S = g_last S + sum over j of (g_last / g_j) k_j^T u_j.
struct DeltaChunk {
  DeltaToken tokens[kDeltaChunk];
  int count;
  int key_stride;  // the widths, padded with zeros
  int value_stride;
  const float* state;
  float* folded;   // gets the state after a whole chunk, unless it is null; may be `state`
  float* updates;  // scratch for each token's u
  int known;       // the leading tokens that the previous call had too, whose results are reused
  bool erases;     // if false, as in Mamba-2, u = rate v
};

}  // namespace forerun
