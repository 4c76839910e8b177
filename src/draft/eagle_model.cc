#include "draft/eagle_model.h"

#include <fmt/ranges.h>

#include <cmath>

#include "base/fail.h"

namespace forerun {
namespace {

void norm_or_copy(Backend& backend, const Norm& norm, Matrix in, Matrix out, RowMap rows = {}) {
  if (norm.scale == nullptr) return backend.enqueue(CopyRowsOp{in, out, rows});
  backend.enqueue(RmsNormOp{in, norm, out, rows});
}

BuildOptions eagle_options(const Model& target, const EagleConfig& config, const DraftOptions& options) {
  return {.ranks = config.mtp && config.mtp->is_sharded ? target.ranks() : nullptr,
          .int8_kv = config.mtp && config.mtp->has_targets_kv && target.options().int8_kv,
          .max_window = options.max_window};
}

// EAGLE's first layer is Llama's without the norm before its attention. In EAGLE-3, that attention reads
// `joined` in place of the residual stream.
struct EagleInputLayer final : DecoderLayer {
  GqaAttention attention;
  RmsNorm mlp_norm;
  Mlp mlp;
  std::optional<Scratch<Matrix>> joined;

  EagleInputLayer(const Builder& b, const LlamaLayerConfig& c, Scratch<Matrix> token_and_state)
      : attention(b / "self_attn", c.attention),
        mlp_norm(b / "post_attention_layernorm", c.norm),
        mlp(b / "mlp", c.mlp),
        joined(c.attention.input_vectors == 2 ? std::optional(token_and_state) : std::nullopt) {}

  Matrix input(const Forward& f, Matrix residual) const {
    const Matrix in = f[joined.value_or(mlp_norm.output())].first(residual.rows);
    if (!joined) f.enqueue(CopyRowsOp{residual, in});
    return in;
  }

  void attend(const Forward& f, Matrix residual) const override {
    attention(f, input(f, residual), add_to(residual));
  }

  void feed_forward(const Forward& f, Matrix residual) const override {
    mlp(f, mlp_norm.deferred(f, residual), add_to(residual));
  }

  void store_kv(const Forward& f, Matrix residual) const override {
    attention.store_kv(f, input(f, residual));
  }
};

}  // namespace

EagleModel::EagleModel(const Model& target, Tensors& target_tensors, EagleConfig config, Tensors& tensors,
                       const DraftOptions& options)
    : target_(target), config_(std::move(config)), stack_(eagle_options(target, config_, options)) {
  const Builder b(stack_);
  const LlamaConfig& shape = config_.shape;
  normed_ = b.activations("normed", shape.hidden);
  joined_ = b.activations("joined", width_of_parts(2, shape.hidden));
  declare_fc(b);
  declare_layers(b);
  b.on_load([&](WeightLoader& loader) {
    load_norms(loader);
    if (config_.fuses_aux) load_aux_vectors(loader);
    vocabulary_.load(loader, shape, target, target_tensors,
                     config_.mtp ? config_.mtp->names.head : "lm_head");
  });
  stack_.load(target.backend(), tensors, {options.precision, shape.widens_bytes});
}

void EagleModel::declare_fc(const Builder& b) {
  const int hidden = config_.shape.hidden;
  if (config_.fuses_aux) {
    fc_ = make_fusion(b, "fc", hidden, static_cast<int>(config_.aux_layers.size()), target_.info().hidden);
    return;
  }
  require_targets_width(config_.shape, target_, "last hidden state");
  if (config_.shape.streams != target_.info().streams)
    fail("the drafter takes {} residual streams, and the model has {}; use a drafter that was made for it",
         config_.shape.streams, target_.info().streams);
  if (config_.mtp && config_.shape.streams > 1) {
    stream_join_ = std::make_unique<StreamJoin>(b.uncounted(), config_.shape, *config_.mtp);
    output_connection_ = config_.mtp->make_output_connection(b);
  } else if (config_.version == 1) {
    fc_ = std::make_unique<Linear>(b.uncounted(), config_.mtp ? config_.mtp->names.projection : "fc", hidden,
                                   2 * hidden,
                                   LinearOptions{.bias = config_.has_bias, .input_parts = {hidden, hidden}});
  }
}

void EagleModel::load_norms(WeightLoader& loader) {
  const auto& mtp = config_.mtp;
  if (config_.version == 1 && !mtp) return;
  const auto read = [&](const std::string& module) {
    return read_norm(loader, module + ".", config_.shape.norm);
  };
  if (config_.shape.has_final_norm) final_norm_ = read(mtp ? mtp->names.final_norm : "norm");
  if (has_streams()) return loader.tensors().ignore("emb.");  // a copy of the target's embedding
  token_norm_ = read(mtp ? mtp->names.token_norm : config_.first_layer + "input_layernorm");
  state_norm_ = read(mtp ? mtp->names.state_norm : config_.first_layer + "hidden_norm");
}

// For committed tokens, the last layer only stores its KV, since nothing reads its output.
void EagleModel::declare_layers(const Builder& b) {
  if (config_.mtp) return layers_.push_back(config_.mtp->make_layer(b.with_store_kv() / config_.first_layer));
  const std::vector<LlamaLayerConfig>& layers = config_.shape.layers;
  const auto builder_of = [&](int layer) { return layer + 1 == std::ssize(layers) ? b.with_store_kv() : b; };
  LlamaLayerConfig first = layers[0];
  first.attention.input_vectors = config_.version == 3 ? 2 : 1;
  layers_.push_back(std::make_unique<EagleInputLayer>(builder_of(0) / config_.first_layer, first, joined_));
  for (int i = 1; i < std::ssize(layers); ++i)
    layers_.push_back(std::make_unique<LlamaLayer>(builder_of(i) / "layers" / i, layers[i]));
}

void EagleModel::load_aux_vectors(WeightLoader& loader) {
  const int width = target_.info().hidden;
  const auto states = static_cast<int>(config_.aux_layers.size());
  const float epsilon = config_.shape.norm.epsilon;
  // A vector over all auxiliary states, with zeros between them as in a row of `features`.
  const auto padded = [&](const char* name, float factor) {
    const std::vector<float> stored = loader.floats(name, states * width);
    std::vector<float> values(width_of_parts(states, width));
    for (int i = 0; i < states * width; ++i)
      values[i / width * round_up(width, kStrideUnit) + i % width] = stored[i] * factor;
    return loader.upload(values);
  };
  if (config_.is_parallel()) {
    const DeviceSpan<float> row = padded("mask_hidden", 1);
    mask_features_ = {row.data, DType::kF32, 1, row.size, round_up(row.size, kStrideUnit)};
  }
  if (config_.norm_before_fc) {
    // The zeros between the states count in the mean, which the scale and epsilon make up for.
    const float filled =
        static_cast<float>(states * width) / static_cast<float>(width_of_parts(states, width));
    return aux_norms_.push_back({padded("input_norm.weight", std::sqrt(filled)).data, epsilon * filled});
  }
  aux_norms_.resize(states);
  for (int i = 0; i < states && config_.fc_norm; ++i)
    aux_norms_[i] = {loader.vector(fmt::format("fc_norm.{}.weight", i), width), epsilon};
}

std::string EagleModel::name() const {
  if (config_.mtp) return "mtp";
  return fmt::format("{}eagle{}", config_.is_parallel() ? "p-" : "", config_.version);
}

std::string EagleModel::describe() const {
  const std::string shape = ModelInfo{config_.shape, stack_.stats()}.describe();
  if (config_.mtp)
    return fmt::format("  {}\n  takes the {} first\n", shape, config_.state_first ? "state" : "token");
  return fmt::format(
      "  {}; {} draft tokens\n  reads the model's hidden states after {} layers\n"
      "  fc_norm {}, norm_before_fc {}, norm_before_residual {}, norm_output {}\n",
      shape, tokens().size, fmt::join(config_.aux_layers, ", "), config_.fc_norm, config_.norm_before_fc,
      config_.norm_before_residual, config_.norm_output);
}

DraftProfile EagleModel::profile() const {
  DraftProfile profile =
      autoregressive_profile(target_, stack_.stats(), stack_.active_bytes().device + vocabulary_.head->bytes);
  if (!config_.is_parallel()) return profile;
  constexpr int kDepth = 5;
  return {.max_depth = kDepth,
          .usual_depth = kDepth,
          .pass = 2 * profile.level,
          .pass_rows = kDepth / 2,
          .level = profile.level / 10};
}

int EagleModel::feature_width() const {
  return width_of_parts(static_cast<int>(config_.aux_layers.size()),
                        has_streams() ? target_.info().residual_width() : target_.info().hidden);
}

EagleActivations EagleModel::make_activations(Arena& arena, int max_rows, int max_logit_rows,
                                              int max_length) const {
  const DType type = target_.backend().traits().activations;
  const int hidden = config_.shape.hidden;
  return {.workspace = {arena, stack_, {hidden, max_rows, max_length}},
          .aux = config_.fuses_aux ? arena.matrix(type, max_rows, feature_width()) : Matrix{},
          .embedded = arena.matrix(DType::kF32, max_rows, hidden),
          .logits = arena.matrix(DType::kF32, max_logit_rows, tokens().size)};
}

void EagleModel::read_target(Matrix features, DeviceSpan<int> sources, Matrix residual,
                             const EagleActivations& memory) const {
  Backend& backend = target_.backend();
  if (!config_.fuses_aux)
    return norm_or_copy(backend, has_streams() ? Norm{} : target_.final_norm(), features, residual,
                        {.from = sources});
  const Matrix aux = memory.aux.first(residual.rows);
  const int width = config_.norm_before_fc ? features.cols : target_.info().hidden;
  for (int i = 0; i < std::ssize(aux_norms_); ++i)
    norm_or_copy(backend, aux_norms_[i], features.part(i, width), aux.part(i, width), {.from = sources});
  backend.enqueue(MatmulOp{aux, fc_->weight(), residual});
}

void EagleModel::read_parents(Matrix outputs, DeviceSpan<int> sources, Matrix residual) const {
  norm_or_copy(target_.backend(), config_.norm_output ? final_norm_ : Norm{}, outputs, residual,
               {.from = sources});
}

void EagleModel::forward(const Batch& batch, const Caches& caches, Matrix residual,
                         const EagleActivations& memory, bool only_store) const {
  Backend& backend = target_.backend();
  const Forward f{stack_, memory.workspace, caches, batch};
  const Matrix embedded = memory.embedded.first(residual.rows);
  const Matrix joined = f[joined_].first(residual.rows);
  if (!only_store) f.begin_pass(Pass::Kind::kDraft);
  f.fill_rope_tables(batch.rows);
  f.enqueue(EmbedOp{*vocabulary_.embedding, batch.rows, embedded});
  if (config_.zeroes_first) f.enqueue(ZeroFirstPositionOp{batch.rows, embedded});
  if (has_streams()) {
    (*stream_join_)(f, embedded, residual);
  } else {
    norm_or_copy(backend, token_norm_, embedded, joined.part(config_.state_first ? 1 : 0, residual.cols));
    norm_or_copy(backend, state_norm_, residual, joined.part(config_.state_first ? 0 : 1, residual.cols));
    if (config_.version == 1) (*fc_)(f, joined, store_in(residual));
  }
  if (config_.version == 3 && config_.norm_before_residual)
    f.enqueue(RmsNormOp{residual, state_norm_, residual});
  for (const auto& layer : layers_) {
    if (only_store && layer == layers_.back()) return layer->store_kv(f, residual);
    layer->forward(f, residual);
  }
}

Matrix EagleModel::predict(const Caches& caches, Matrix outputs, const EagleActivations& memory) const {
  if (has_streams()) outputs = output_connection_->read({stack_, memory.workspace, caches}, outputs);
  const Matrix normed = memory.workspace[normed_].first(outputs.rows);
  norm_or_copy(target_.backend(), final_norm_, outputs, normed);
  target_.backend().enqueue(MatmulOp{normed, *vocabulary_.head, memory.logits.first(outputs.rows)});
  return memory.logits.first(outputs.rows);
}

}  // namespace forerun
