// Loads an EagleModel.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "draft/eagle_model.h"
#include "model/weight_loader.h"

namespace forerun {

EagleModel::EagleModel(const Model& target, Tensors& target_tensors, EagleConfig config, Tensors& tensors)
    : target_(target),
      config_(std::move(config)),
      vectors_(target.backend()),
      layers_(target.backend(), config_.shape, vectors_) {
  WeightLoader loader(layers_, tensors, vectors_);
  const int hidden = layers_.config.hidden;
  load_input(loader, tensors);
  load_embedding(loader, tensors);
  for (std::size_t i = 0; i < layers_.weights.size(); ++i) {
    const std::string prefix = i == 0 ? config_.first_layer : fmt::format("layers.{}.", i);
    const bool joins = i == 0 && config_.version == 3;
    if (i > 0 || joins) layers_.weights[i].attention_norm = loader.norm(prefix + "input_layernorm", hidden);
    if (joins) state_norm_ = loader.norm(prefix + "hidden_norm", hidden);
    loader.layer(prefix, std::vector(joins ? 2 : 1, hidden), layers_.weights[i]);
  }
  if (config_.version == 3) final_norm_ = loader.norm("norm", hidden);
  load_head(loader, tensors, target_tensors);
  bytes_ = loader.pack_all();
}

void EagleModel::require_targets_width(const char* borrowed) const {
  if (layers_.config.hidden == target_.config().hidden) return;
  fail(
      "the drafter takes the model's {}, but is {} wide and the model {}; use a drafter that was made for it",
      borrowed, layers_.config.hidden, target_.config().hidden);
}

void EagleModel::load_input(WeightLoader& loader, Tensors& tensors) {
  const int hidden = layers_.config.hidden;
  if (!config_.fuses_taps) {
    require_targets_width("last hidden state");
    if (config_.version == 1)
      loader.defer(fc_, loader.linear({{"fc", hidden}}, {hidden, hidden}, tensors.has("fc.bias")));
    return;
  }
  const int width = target_.config().hidden;
  const auto taps = static_cast<int>(config_.taps.size());
  loader.defer(fc_, loader.linear({{"fc", hidden}}, std::vector(taps, width)));
  const auto padded = [&](const std::vector<float>& stored, float factor) {
    std::vector<float> values(width_of_parts(taps, width));
    for (int i = 0; i < taps * width; ++i)
      values[i / width * round_up(width, kStrideUnit) + i % width] = stored[i] * factor;
    return vectors_.copy_of(values);
  };
  if (config_.is_parallel()) {
    const DeviceSpan<float> row = padded(tensors.vector("mask_hidden", taps * width), 1);
    mask_features_ = {row.data, DType::kF32, 1, row.size, round_up(row.size, kStrideUnit)};
  }
  if (config_.norm_each_tap) {
    for (int i = 0; i < taps; ++i) tap_norms_.push_back(loader.norm(fmt::format("fc_norm.{}", i), width));
  } else if (config_.norm_all_taps) {
    // The zeros between the taps count in the mean, which the scale and epsilon make up for.
    const float filled = static_cast<float>(taps * width) / static_cast<float>(width_of_parts(taps, width));
    tap_norms_.push_back({padded(tensors.vector("input_norm.weight", taps * width), std::sqrt(filled)).data,
                          layers_.config.norm_epsilon * filled});
  } else {
    tap_norms_.resize(taps);
  }
}

// Vocabularies may differ in their padding: the target's extra ids get zeros.
void EagleModel::load_embedding(WeightLoader& loader, const Tensors& tensors) {
  if (!tensors.has("embed_tokens.weight")) {
    require_targets_width("embedding");
    embedding_ = target_.embedding();
    return;
  }
  WeightSource table = loader.linear({{"embed_tokens", layers_.config.vocabulary}}, {layers_.config.hidden});
  table.read = [read = table.read, stored = table.outputs, width = table.inputs](int first, int count,
                                                                                 Bf16* rows) {
    std::fill_n(rows, std::size_t{1} * count * width, Bf16{});
    if (first < stored) read(first, std::min(count, stored - first), rows);
  };
  table.outputs = target_.config().vocabulary;
  loader.defer(embedding_, std::move(table));
}

void EagleModel::load_head(WeightLoader& loader, Tensors& tensors, Tensors& target_tensors) {
  const int vocabulary = target_.config().vocabulary;
  const bool own = tensors.has("lm_head.weight");
  std::vector<Token> tokens(own ? std::min(layers_.config.vocabulary, vocabulary) : vocabulary);
  std::iota(tokens.begin(), tokens.end(), 0);
  const std::vector<std::int64_t> offsets =
      tensors.has("d2t") ? tensors.integers("d2t") : std::vector<std::int64_t>();
  if (!offsets.empty()) tokens.clear();
  for (const std::int64_t offset : offsets) {
    if (offset < 0 || offset >= vocabulary - std::ssize(tokens)) {
      fail(
          "the drafter's d2t has the offset {} at {}, which leads outside the model's {} tokens; use a "
          "drafter that was made for it",
          offset, tokens.size(), vocabulary);
    }
    tokens.push_back(static_cast<Token>(std::ssize(tokens) + offset));
  }
  tokens_ = vectors_.copy_of(tokens);

  if (own) {
    WeightSource head = loader.linear(
        {{"lm_head", offsets.empty() ? layers_.config.vocabulary : tokens_.size}}, {layers_.config.hidden});
    head.outputs = tokens_.size;
    return loader.defer(head_, std::move(head));
  }
  require_targets_width("head");
  head_ = target_.head();
  if (offsets.empty()) return;
  const int width = layers_.config.hidden;
  const char* name = target_tensors.has("lm_head.weight") ? "lm_head.weight" : "model.embed_tokens.weight";
  const auto read_chosen = [tokens, width, read = target_tensors.matrix(name, vocabulary, width)](
                               int first, int count, Bf16* rows) {
    for (int i = 0; i < count; ++i) read(tokens[first + i], 1, rows + std::int64_t{i} * width);
  };
  loader.defer(head_, {.outputs = tokens_.size, .inputs = width, .read = read_chosen});
}

}  // namespace forerun
