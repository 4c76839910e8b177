#include "layers/hyper_connection.h"

#include <algorithm>

namespace forerun {
namespace {

// An fp32 matrix as bf16 rows. Its columns are cut into `parts` blocks. Each block becomes `rows` rows of
// rounded values, and then `rows` rows of their rounding errors.
WeightSource split_into_bf16(const std::vector<float>& values, int rows, int parts) {
  const auto split = std::make_shared<std::vector<Bf16>>(2 * values.size());
  const int cols = static_cast<int>(values.size()) / rows / parts;
  for (int i = 0; i < std::ssize(values); ++i) {
    Bf16* rounded = &(*split)[(i / cols % parts * 2 * rows + i / cols / parts) * cols + i % cols];
    *rounded = to_bf16(values[i]);
    rounded[rows * cols] = to_bf16(values[i] - to_float(*rounded));
  }
  return {
      .outputs = 2 * rows * parts, .inputs = cols, .read = [split, cols](int first, int count, Bf16* out) {
        std::copy_n(split->begin() + first * cols, count * cols, out);
      }};
}

std::vector<LinearPart> gate_inputs(const StreamsConfig& c, HyperConnection::Use use) {
  std::vector<LinearPart> parts{{"input_mix_weight_down", c.rank}};
  if (use == HyperConnection::Use::kAroundSublayer) parts.push_back({"block_inject_weight", c.streams});
  return parts;
}

}  // namespace

ManifoldHyperConnection::ManifoldHyperConnection(const Builder& b, const std::string& name,
                                                 const StreamsConfig& c, Use use)
    : HyperConnection(b, c),
      logits_(use == Use::kOutput ? c.streams : (2 + c.streams) * c.streams),
      sinkhorn_rounds_(use == Use::kOutput ? 0 : c.sinkhorn_rounds),
      normed_(b.activations("normed streams", c.width())),
      projected_(b.scratch(
          fmt::format("stream logits {}", logits_),
          [this, c](const ScratchAllocator& a) { return a.f32(2 * logits_ * c.streams, c.streams); })),
      input_(b.f32("stream mixture", c.norm.size)),
      mixes_(b.scratch("stream mixes",
                       [](const ScratchAllocator& a) { return a.arena.span<StreamMix>(a.sizes.rows); })) {
  b.count_dense(projection_, std::int64_t{2} * logits_ * c.width());
  b.on_load([this, name = b.name(name), c](WeightLoader& loader) { load(loader, name, c); });
}

void ManifoldHyperConnection::load(WeightLoader& loader, const std::string& name, const StreamsConfig& c) {
  norm_ = {loader.upload(std::vector(c.width(), 1.0F)).data, c.norm.epsilon};
  // A matmul with so few outputs and so many inputs leaves most of a GPU idle. There, each stream becomes a
  // row with its own block of outputs; see MixLogits.
  const int parts = loader.backend().traits().runs_ahead() && c.norm.size % kStrideUnit == 0 ? c.streams : 1;
  loader.pack_later(projection_,
                    split_into_bf16(loader.array(name + "_fn", {logits_, c.width()}), logits_, parts));
  const std::vector<float> stored = loader.floats(name + "_scale", sinkhorn_rounds_ > 0 ? 3 : 1);
  std::vector<float> scales(logits_);
  for (int i = 0; i < logits_; ++i) scales[i] = stored[std::min(i / c.streams, 2)];
  weights_ = {{}, parts, loader.upload(scales).data, loader.vector(name + "_base", logits_), c.epsilon};
}

Matrix ManifoldHyperConnection::read(const Forward& f, Matrix streams) const {
  const Matrix normed = f[normed_].first(streams.rows);
  ReadStreamsOp op{streams, weights_, f[input_].first(streams.rows)};
  const int parts = weights_.parts;
  const Matrix cut{normed.data, normed.type, parts * normed.rows, normed.cols / parts, normed.stride / parts};
  op.logits.projected = f[projected_].first(cut.rows).columns(0, projection_->cols);
  if (sinkhorn_rounds_ > 0) {
    op.mixes = f[mixes_].first(streams.rows);
    op.sinkhorn_rounds = sinkhorn_rounds_;
    op.cleared = branch(f, streams).to;
  }
  f.enqueue(RmsNormOp{streams, norm_, normed});
  f.enqueue(MatmulOp{cut, *projection_, op.logits.projected});
  f.enqueue(op);
  return op.input;
}

void ManifoldHyperConnection::write(const Forward& f, Matrix streams) const {
  f.enqueue(WriteStreamsOp{branch(f, streams).to, f[mixes_], streams});
}

GatedHyperConnection::GatedHyperConnection(const Builder& b, const StreamsConfig& c, Use use)
    : HyperConnection(b, c),
      norm_(b / "hc_norm", c.norm_by_stream()),
      down_(b, gate_inputs(c, use), c.width(), {.stays_bf16 = true}),
      up_(b, "input_mix_weight_up", c.width(), c.rank, {.stays_bf16 = true}),
      normed_(b.activations("normed streams", c.width())),
      reduced_(b.f32("reduced streams", c.rank + c.streams)),
      activated_(b.activations("reduced streams", c.rank)),
      gates_(b.f32("stream gates", c.width())),
      input_(use == Use::kOutput ? b.f32("stream mixture", c.norm.size)
                                 : b.activations("normed", c.norm.size)) {}

Matrix GatedHyperConnection::read(const Forward& f, Matrix streams) const {
  const Matrix normed = f[normed_].first(streams.rows);
  const Matrix activated = f[activated_].first(streams.rows);
  const Matrix input = f[input_].first(streams.rows);
  norm_(f, streams, normed);
  f.enqueue(ActivationOp{ActivationOp::Function::kSilu, down_(f, normed, f[reduced_]), activated,
                         static_cast<float>(input.cols) / static_cast<float>(streams.cols)});
  f.enqueue(MeanStreamsOp{normed, input, up_(f, activated, f[gates_]), branch(f, streams).to});
  return input;
}

void GatedHyperConnection::write(const Forward& f, Matrix streams) const {
  f.enqueue(InjectBranchOp{branch(f, streams).to, f[reduced_], f[activated_].cols, streams});
}

}  // namespace forerun
