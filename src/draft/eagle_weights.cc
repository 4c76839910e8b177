// Loads an EagleModel.

#include <cmath>

#include <utility>

#include "base/fail.h"
#include "draft/eagle_model.h"
#include "layers/weight_loader.h"

namespace forerun {
namespace {

// An MTP layer with experts is too large for every rank to have it whole, and fits the target's layout.
bool is_shared_out(const EagleConfig& config, const ModelConfig& target) {
  const ModelConfig& own = config.shape;
  return config.mtp && own.expert_parameters() > 0 && target.expert_parameters() > 0 &&
         own.experts.routing.experts == target.experts.routing.experts &&
         own.heads.queries == target.heads.queries && own.heads.kv == target.heads.kv;
}

}  // namespace

EagleModel::EagleModel(const Model& target, Tensors& target_tensors, EagleConfig config, Tensors& tensors,
                       Precision precision)
    : target_(target),
      config_(std::move(config)),
      vectors_(target.backend()),
      layers_(target.backend(), config_.shape, vectors_,
              is_shared_out(config_, target.config()) ? target.ranks() : nullptr) {
  WeightLoader loader(layers_, tensors, vectors_, precision);
  const int hidden = layers_.config.hidden;
  load_input(loader, tensors);

  for (int i = 0; i < layers_.size(); ++i) {
    const std::string prefix = i == 0 ? config_.first_layer : fmt::format("layers.{}.", i);
    const bool joins = i == 0 && config_.version == 3;
    if (i > 0 || joins || config_.mtp)
      layers_.weights[i].attention_norm = loader.shifted_norm(prefix + "input_layernorm", hidden);
    if (joins) {
      token_norm_ = layers_.weights[0].attention_norm;
      state_norm_ = loader.norm(prefix + "hidden_norm", hidden);
    }
    loader.layer(i, prefix, std::vector(joins ? 2 : 1, hidden));
    if (i + 1 == layers_.size()) loader.keys_and_values(i, prefix, std::vector(joins ? 2 : 1, hidden));
  }
  if (config_.version == 3) final_norm_ = loader.norm("norm", hidden);
  vocabulary_.load(loader, tensors, layers_.config, target, target_tensors, vectors_,
                   config_.mtp ? config_.mtp->head : "lm_head");
  bytes_ = loader.pack_all();
}

void EagleModel::load_input(WeightLoader& loader, Tensors& tensors) {
  const int hidden = layers_.config.hidden;
  if (!config_.fuses_taps) {
    require_targets_width(layers_.config, target_, "last hidden state");
    if (const std::optional<MtpNames>& names = config_.mtp) {
      token_norm_ = loader.shifted_norm(names->token_norm, hidden);
      state_norm_ = loader.shifted_norm(names->state_norm, hidden);
      final_norm_ = loader.shifted_norm(names->final_norm, hidden);
    }
    if (config_.version == 1)
      loader.defer(fc_, loader.linear({{config_.mtp ? config_.mtp->projection : "fc", hidden}},
                                      {hidden, hidden}, config_.has_bias));
    return;
  }
  const int width = target_.config().hidden;
  const auto taps = static_cast<int>(config_.taps.size());
  loader.defer(fc_, loader.fusion("fc", hidden, taps, width));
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

}  // namespace forerun
