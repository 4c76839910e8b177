#pragma once

#include "layers/hyper_connection.h"
#include "layers/recurrent_state.h"

namespace forerun {

struct NgramConfig {
  StreamsConfig streams;
  int width = 0;  // of all heads' embeddings together
  int order = 0;  // the longest n-gram; it is also the convolution's dilation
  int heads_per_order = 0;
  int taps = 0;
  int table_multiple = 0;  // the stored table is padded to a multiple of this many rows
  Token eos = 0;
  int head_rows = 0;  // roughly: the exact numbers are stored with the weights

  int heads() const { return (order - 1) * heads_per_order; }
  int span() const { return (taps - 1) * order + 1; }  // the tokens that the convolution covers
};

// Qwen4's n-gram embedding: looks up hashes of the last tokens, and adds a gated and convolved projection of
// the rows to each stream. Every rank has all of it.
class NgramEmbedding {
 public:
  NgramEmbedding(const Builder& b, const NgramConfig& config);

  void operator()(const Forward& f, Matrix streams) const;

 private:
  struct Buffers {
    Matrix embedded, projected, queries, gated;
    Matrix raw;  // the convolution's input, and then the token id
  };

  std::int64_t load_hashes(WeightLoader& loader, const Builder& b);

  NgramConfig config_;
  RecurrentState state_;
  Linear projection_;
  GroupRmsNorm key_norm_, query_norm_, conv_norm_;
  WeightPtr table_;
  NgramLookupOp lookup_{};  // its hashes
  const float* filters_ = nullptr;
  Scratch<Buffers> buffers_;
};

}  // namespace forerun
