#include "draft/eagle_model.h"

namespace forerun {

EagleActivations EagleModel::make_activations(Arena& arena, int max_rows, int max_logit_rows,
                                              int max_length) const {
  const Backend& backend = target_.backend();
  const DType type = backend.traits().activations;
  const auto taps = static_cast<int>(config_.taps.size());
  return {.layers = LayerMemory(arena, backend, layers_.config, max_rows, max_length),
          .taps = arena.matrix(type, max_rows, width_of_parts(taps, target_.config().hidden)),
          .embedded = arena.matrix(DType::kF32, max_rows, layers_.config.hidden),
          .joined = arena.matrix(type, max_rows, width_of_parts(2, layers_.config.hidden)),
          .logits = arena.matrix(DType::kF32, max_logit_rows, head_->cols)};
}

void EagleModel::read_target(Matrix features, DeviceSpan<int> sources, Matrix stream,
                             const EagleActivations& memory) const {
  Backend& ops = target_.backend();
  if (!config_.fuses_taps) return ops.rms_norm(features, target_.final_norm(), stream, {.from = sources});
  const Matrix taps = memory.taps.first(stream.rows);
  const int width = config_.norm_all_taps ? features.cols : target_.config().hidden;
  for (int i = 0; i < std::ssize(tap_norms_); ++i)
    ops.rms_norm(features.part(i, width), tap_norms_[i], taps.part(i, width), {.from = sources});
  ops.matmul(taps, *fc_, stream, Write::kStore);
}

void EagleModel::read_parents(Matrix outputs, DeviceSpan<int> sources, Matrix stream) const {
  target_.backend().rms_norm(outputs, config_.norm_output ? final_norm_ : Norm{}, stream, {.from = sources});
}

void EagleModel::forward(const Batch& batch, KvCache cache, Matrix stream,
                         const EagleActivations& memory) const {
  Backend& ops = target_.backend();
  const Matrix embedded = memory.embedded.first(stream.rows);
  const Matrix joined = memory.joined.first(stream.rows);
  layers_.fill_rotations(batch, memory.layers);
  ops.embed(*embedding_, batch.rows, embedded);
  // Version 1 has neither of these norms, nor one before its first attention.
  ops.rms_norm(embedded, layers_.weights[0].attention_norm, joined.part(0, stream.cols), {});
  ops.rms_norm(stream, state_norm_, joined.part(1, stream.cols), {});
  if (config_.version == 1) {
    ops.matmul(joined, *fc_, stream, Write::kStore);
    layers_.run(0, stream, batch, cache, memory.layers);
  } else {
    if (config_.norm_before_residual) ops.rms_norm(stream, state_norm_, stream, {});
    layers_.run(0, stream, batch, cache, memory.layers, joined);
  }
  for (int i = 1; i < cache.layers; ++i) layers_.run(i, stream, batch, cache, memory.layers);
}

Matrix EagleModel::predict(Matrix outputs, int rows, DeviceSpan<int> sources,
                           const EagleActivations& memory) const {
  const Matrix normed = memory.layers.normed.first(rows);
  Matrix logits = memory.logits.first(rows);
  target_.backend().rms_norm(outputs, final_norm_, normed, {.from = sources});
  target_.backend().matmul(normed, *head_, logits, Write::kStore);
  return logits;
}

}  // namespace forerun
