#include "pooling/pooling_head.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"

namespace forerun {

PoolingHead::PoolingHead(const PoolingSpec& spec, Tensors& tensors, std::optional<AnswerTokens> answer,
                         const Notify& notify)
    : normalizes_(spec.normalizes), size_(spec.hidden) {
  for (const DenseSpec& dense : spec.dense) {
    layers_.push_back(dense.folder.empty()
                          ? read_dense(tensors, dense)
                          : read_dense(*open_stored_tensors(dense.folder, Role::kTarget, notify), dense));
  }
  if (answer) layers_.push_back(read_answer_rows(tensors, std::get<DecoderSpec>(spec.body).config, *answer));
  if (spec.task == Task::kRerank) layers_.back().activation = spec.score_activation;
  if (!layers_.empty()) size_ = static_cast<int>(layers_.back().bias.size());
}

PoolingHead::Dense PoolingHead::read_dense(Tensors& tensors, const DenseSpec& spec) {
  const std::vector<float> stored = tensors.array(spec.module + ".weight", {spec.outputs, spec.inputs});
  Dense dense{
      std::vector<float>(stored.size()),
      spec.has_bias ? tensors.vector(spec.module + ".bias", spec.outputs) : std::vector<float>(spec.outputs),
      spec.activation};
  for (std::size_t i = 0; i < stored.size(); ++i)
    dense.weights[i % spec.inputs * spec.outputs + i / spec.inputs] = stored[i];
  return dense;
}

// The difference of two logits is a product with the difference of two rows of the LM head.
PoolingHead::Dense PoolingHead::read_answer_rows(Tensors& tensors, const DecoderConfig& model,
                                                 AnswerTokens answer) {
  const bool has_own_head = !model.tied_head || tensors.has("lm_head.weight");
  const MatrixSource head = tensors.matrix(has_own_head ? "lm_head.weight" : "model.embed_tokens.weight",
                                           {model.vocabulary, model.hidden});
  Dense dense{std::vector<float>(model.hidden), {0}};
  const auto add = [&](Token token, float sign) {
    if (token < 0 || token >= model.vocabulary)
      fail("the reranker answers with the token {}, but has only {} tokens; fetch its files again", token,
           model.vocabulary);
    std::vector<Bf16> row(model.hidden);
    head.values(token, 1, row.data());
    for (int i = 0; i < model.hidden; ++i) dense.weights[i] += sign * model.logit_scale * to_float(row[i]);
  };
  add(answer.yes, 1);
  if (answer.no) add(*answer.no, -1);
  return dense;
}

std::vector<float> PoolingHead::operator()(std::vector<float> state, int dimensions) const {
  for (const auto& [weights, bias, activation] : layers_) {
    std::vector<float> sums = bias;
    for (std::size_t input = 0; input < state.size(); ++input) {
      for (std::size_t i = 0; i < sums.size(); ++i)
        sums[i] += state[input] * weights[input * sums.size() + i];
    }
    for (float& sum : sums) {
      if (activation == DenseSpec::Activation::kTanh) sum = std::tanh(sum);
      if (activation == DenseSpec::Activation::kSigmoid) sum = sigmoid(sum);
    }
    state = std::move(sums);
  }
  state.resize(dimensions);
  if (!normalizes_) return state;
  double squares = 0;
  for (const float value : state) squares += double{value} * value;
  const auto length = static_cast<float>(std::max(std::sqrt(squares), 1e-12));  // PyTorch's floor
  for (float& value : state) value /= length;
  return state;
}

}  // namespace forerun
