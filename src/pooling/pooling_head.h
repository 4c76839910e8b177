#pragma once

#include <vector>

#include "checkpoint/tensors.h"
#include "load/pooling_spec.h"

namespace forerun {

// Turns a text's pooled state into its embedding or its score. That is little work, so it runs on the host,
// in fp32.
class PoolingHead {
 public:
  // `tensors` are the model's. `answer` is set if a language model's tokens give the score.
  PoolingHead(const PoolingSpec& spec, Tensors& tensors, std::optional<AnswerTokens> answer,
              const Notify& notify);

  int size() const { return size_; }
  // Keeps the first `dimensions` values, and then normalises if the model does.
  std::vector<float> operator()(std::vector<float> state, int dimensions) const;

 private:
  struct Dense {
    std::vector<float> weights;  // [input][output]
    std::vector<float> bias;
    DenseSpec::Activation activation = DenseSpec::Activation::kIdentity;
  };

  static Dense read_dense(Tensors& tensors, const DenseSpec& spec);
  static Dense read_answer_rows(Tensors& tensors, const DecoderConfig& model, AnswerTokens answer);

  std::vector<Dense> layers_;
  bool normalizes_;
  int size_;
};

}  // namespace forerun
