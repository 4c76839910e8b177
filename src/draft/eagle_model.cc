#include "draft/eagle_model.h"

#include <fmt/ranges.h>

namespace forerun {

std::string EagleModel::name() const {
  if (config_.mtp) return "mtp";
  return fmt::format("{}eagle{}", config_.is_parallel() ? "p-" : "", config_.version);
}

std::string EagleModel::describe() const {
  if (config_.mtp)
    return fmt::format("  {}\n  takes the {} first\n", forerun::describe(config_.shape),
                       config_.state_first ? "state" : "token");
  return fmt::format(
      "  {}; {} draft tokens\n  reads the model's streams after {} layers\n"
      "  fc_norm {}, norm_before_fc {}, norm_before_residual {}, norm_output {}\n",
      forerun::describe(config_.shape), tokens().size, fmt::join(config_.taps, ", "), config_.norm_each_tap,
      config_.norm_all_taps, config_.norm_before_residual, config_.norm_output);
}

DraftProfile EagleModel::profile() const {
  DraftProfile profile =
      stepwise_profile(target_, config_.shape, layers_.pass_bytes() + vocabulary_.head->bytes);
  if (!config_.is_parallel()) return profile;
  constexpr int kDepth = 5;
  return {.max_depth = kDepth,
          .usual_depth = kDepth,
          .pass = 2 * profile.level,
          .pass_rows = kDepth / 2,
          .level = profile.level / 10};
}

EagleActivations EagleModel::make_activations(Arena& arena, int max_rows, int max_logit_rows,
                                              int max_length) const {
  const Backend& backend = target_.backend();
  const DType type = backend.traits().activations;
  const auto taps = static_cast<int>(config_.taps.size());
  return {.layers = LayerMemory(arena, layers_, max_rows, max_length),
          .taps = arena.matrix(type, max_rows, width_of_parts(taps, target_.config().hidden)),
          .embedded = arena.matrix(DType::kF32, max_rows, layers_.config.hidden),
          .joined = arena.matrix(type, max_rows, width_of_parts(2, layers_.config.hidden)),
          .logits = arena.matrix(DType::kF32, max_logit_rows, tokens().size)};
}

void EagleModel::read_target(Matrix features, DeviceSpan<int> sources, Matrix stream,
                             const EagleActivations& memory) const {
  Backend& ops = target_.backend();
  if (!config_.fuses_taps)
    return ops.enqueue(RmsNormOp{features, target_.final_norm(), stream, {.from = sources}});
  const Matrix taps = memory.taps.first(stream.rows);
  const int width = config_.norm_all_taps ? features.cols : target_.config().hidden;
  for (int i = 0; i < std::ssize(tap_norms_); ++i)
    ops.enqueue(RmsNormOp{features.part(i, width), tap_norms_[i], taps.part(i, width), {.from = sources}});
  ops.enqueue(MatmulOp{taps, *fc_, stream});
}

void EagleModel::read_parents(Matrix outputs, DeviceSpan<int> sources, Matrix stream) const {
  target_.backend().enqueue(
      RmsNormOp{outputs, config_.norm_output ? final_norm_ : Norm{}, stream, {.from = sources}});
}

void EagleModel::forward(const Batch& batch, const Caches& caches, Matrix stream,
                         const EagleActivations& memory, bool only_store) const {
  Backend& ops = target_.backend();
  const Matrix embedded = memory.embedded.first(stream.rows);
  const Matrix joined = memory.joined.first(stream.rows);
  if (!only_store) layers_.begin_pass(Pass::Kind::kDraft, batch);
  layers_.fill_rotations(batch, memory.layers);
  ops.enqueue(EmbedOp{*vocabulary_.embedding, batch.rows, embedded});
  if (config_.zeroes_first) ops.enqueue(ZeroFirstPositionOp{batch.rows, embedded});
  // EAGLE-1 has neither of these norms, nor one before its first attention.
  ops.enqueue(RmsNormOp{embedded, token_norm_, joined.part(config_.state_first ? 1 : 0, stream.cols)});
  ops.enqueue(RmsNormOp{stream, state_norm_, joined.part(config_.state_first ? 0 : 1, stream.cols)});
  if (config_.version == 1) ops.enqueue(MatmulOp{joined, *fc_, stream});
  if (config_.version == 3 && config_.norm_before_residual)
    ops.enqueue(RmsNormOp{stream, state_norm_, stream});
  for (int i = 0; i < layers_.size(); ++i) {
    const Matrix input = i == 0 && config_.version == 3 ? joined : Matrix{};
    if (i + 1 < layers_.size() || !only_store) {
      layers_.run(i, stream, batch, caches, memory.layers, input);
    } else {
      layers_.store(i, layers_.attention_input(i, stream, memory.layers, input), batch, caches,
                    memory.layers);
    }
  }
}

Matrix EagleModel::predict(Matrix outputs, const EagleActivations& memory) const {
  const Matrix normed = memory.layers.normed.first(outputs.rows);
  Matrix logits = memory.logits.first(outputs.rows);
  target_.backend().enqueue(RmsNormOp{outputs, final_norm_, normed});
  target_.backend().enqueue(MatmulOp{normed, *vocabulary_.head, logits});
  return logits;
}

}  // namespace forerun
