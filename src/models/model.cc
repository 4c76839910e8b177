#include "models/model.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "checkpoint/tensor_names.h"
#include "checkpoint/tower_error.h"
#include "layers/moe.h"
#include "models/layouts.h"

namespace forerun {
namespace {

bool have_same_values(const MatrixSource& a, const MatrixSource& b) {
  constexpr int kRows = 64;
  std::vector<Bf16> first(std::size_t{kRows} * a.cols);
  std::vector<Bf16> second(first.size());
  for (int row = 0; row < a.rows; row += kRows) {
    a.values(row, std::min(kRows, a.rows - row), first.data());
    b.values(row, std::min(kRows, a.rows - row), second.data());
    if (std::memcmp(first.data(), second.data(), first.size() * sizeof(Bf16)) != 0) return false;
  }
  return true;
}

BuildOptions whole_model(const DecoderSpec& spec, const ModelOptions& options) {
  // Under context parallelism, ranks store the keys of rows whose block tables they do not see.
  const bool frees = options.frees_windows && (options.ranks == nullptr || options.ranks->layout().cp == 1);
  return {.int8_kv = options.int8_kv,
          .expire_windows_below = frees ? spec.config.max_length : 0,
          .context = options.context,
          .max_window = options.max_window};
}

BuildOptions own_shard(const DecoderSpec& spec, const ModelOptions& options, const ModelInfo& info) {
  BuildOptions own = whole_model(spec, options);
  if (options.original != nullptr) own.original = &options.original->stack();
  if (Ranks* ranks = own.ranks = options.ranks) {
    own.layout = ranks->layout();
    own.rank = ranks->rank();
    own.kv_shards = own.layout.dcp;
    own.kv_group = &ranks->kv_shards();
  }
  if (const Pipeline* pipeline = options.pipeline) {
    const std::vector<int> edges = stage_edges(info, pipeline->stages());
    own.first_layer = edges[pipeline->stage()];
    own.end_layer = edges[pipeline->stage() + 1];
  }
  return own;
}

void ignore_mtp_layers(const DecoderConfig& config, Tensors& tensors) {
  constexpr int kMaxMtpLayers = 8;
  for (int i = 0; config.announces_mtp && i < kMaxMtpLayers; ++i)
    tensors.ignore(fmt::format("model.layers.{}.", config.num_layers + i));
  for (const char* prefix : {kMtpPrefix, kMimoMtpPrefix}) tensors.ignore(prefix);
}

// Runs the last layer, and leaves its output for the batch's logit rows in `kept`.
void forward_logit_rows(const DecoderLayer& layer, Forward f, Matrix residual, Matrix kept) {
  f.only_fills_caches = kept.rows == 0;
  layer.attend(f, residual);
  if (kept.rows == 0) return;
  f.enqueue(CopyRowsOp{residual, kept, {.from = f.batch.logit_rows}});
  // An MoE reads `rows` only to skip padding. Real rows come first, and are at least as many as the logit
  // rows.
  f.batch.rows = f.batch.rows.first(kept.rows);
  layer.feed_forward(f, kept);
}

}  // namespace

Model::Model(Backend& backend, DecoderSpec spec, Tensors& tensors, const Notify& notify,
             const ModelOptions& options)
    : spec_(std::move(spec)),
      options_(options),
      info_(spec_.info(whole_model(spec_, options))),
      stack_(own_shard(spec_, options, info_)),
      layers_(spec_.make_layers(Builder(stack_))),
      output_connection_(info_.streams > 1 ? spec_.make_output_connection(Builder(stack_) / "model")
                                           : nullptr),
      lacks_final_norm_(!info_.has_final_norm),
      final_norm_((Builder(stack_) / "model.norm").skipped_if(lacks_final_norm_), info_.norm),
      embedding_(is_drafter() ? options.original->embedding() : nullptr) {
  if (options.vocabulary > 0) info_.vocabulary = options.vocabulary;
  const Notify tell = notify ? notify : [](const std::string&) {};
  Builder(stack_).on_load([&](WeightLoader& loader) {
    ignore_other_stages(loader.tensors());
    if (is_last_stage()) load_embedding_and_head(loader, tell);
  });
  ignore_mtp_layers(info_, tensors);
  if (!spec_.tower) {
    for (const char* prefix : kTowerPrefixes) tensors.ignore(prefix);
  }
  if (spec_.tower && !is_drafter())
    tower_ = for_tower([&] { return std::make_unique<VisionTower>(backend, *spec_.tower, tensors, tell); });
  const std::unique_ptr<Tensors> view = spec_.view_tensors ? spec_.view_tensors(tensors) : nullptr;
  stack_.load(backend, view ? *view : tensors,
              {.precision = options.precision,
               .widens_bytes = info_.widens_bytes,
               .notify = tell,
               .may_refit = options.measure_importances != nullptr,
               .place = [&](std::span<PendingWeight> weights) {
                 if (options.place) host_layers_ = options.place(*this, weights);
               }});
  if (!head_) head_ = embedding_;
  if (options.measure_importances != nullptr && on_any_rank(stack_.can_refit()))
    stack_.refit(options.measure_importances(*this));
}

void Model::ignore_other_stages(Tensors& tensors) const {
  for (int i = 0; i < info_.num_layers; ++i) {
    if (i < stack_.options().first_layer || i >= stack_.options().end_layer)
      tensors.ignore(fmt::format("model.layers.{}.", i));
  }
  for (const char* prefix : {"model.embed_tokens.", "lm_head."}) {
    if (!is_last_stage()) tensors.ignore(prefix);
  }
}

void Model::load_embedding_and_head(WeightLoader& loader, const Notify& notify) {
  const auto table = [&](const char* module) {
    return loader.table(module, spec_.config.vocabulary, info_.vocabulary, info_.hidden);
  };
  const bool is_tied = info_.tied_head;
  const bool has_head = loader.tensors().has("lm_head.weight");
  if (!has_head && !is_tied)
    fail(
        "the weights lack lm_head.weight, and tie_word_embeddings in config.json is not true; fetch both "
        "again");
  const bool has_only_head = is_tied && has_head && !loader.tensors().has("model.embed_tokens.weight");
  const bool has_both = has_head && !has_only_head;
  MatrixSource embedding = table(has_only_head ? "lm_head" : "model.embed_tokens");
  MatrixSource head = has_both ? table("lm_head") : embedding;
  bool needs_own_head =
      is_drafter() || (has_both && (!is_tied || !embedding.lora.empty() || !head.lora.empty()));
  if (has_both && !needs_own_head && !have_same_values(embedding, head)) {
    notify("config.json ties the embeddings, but lm_head.weight differs from them, so it is used");
    needs_own_head = true;
  }
  if (splits_head())
    head =
        slice_rows(std::move(head), head_slice(info_.vocabulary, ranks()->tensor().rank(), rank_layout().tp));
  if (needs_own_head || splits_head())
    loader.pack_later(head_, loader.as_table(std::move(head), options_.tables));
  if (!is_drafter()) loader.pack_later(embedding_, loader.as_table(std::move(embedding), options_.tables));
}

bool Model::has_w4a8_experts() const {
  return std::ranges::any_of(stack_.moe_layers(),
                             [](const Moe* moe) { return moe->format() == ExpertFormat::kW4A8; });
}

Activations Model::make_activations(Arena& arena, int max_rows, int max_logit_rows, int max_length,
                                    int more_tree_rows) const {
  const PassSizes sizes{info_.hidden, max_rows, max_length, max_logit_rows + more_tree_rows};
  if (!is_last_stage()) max_logit_rows = 0;
  Activations memory{.workspace = {arena, stack_, sizes},
                     .embedded = output_connection_ || (info_.rereads_embedding && stages() > 1)
                                     ? arena.matrix(DType::kF32, max_rows, info_.hidden)
                                     : Matrix{},
                     .residual = arena.matrix(DType::kF32, max_rows, info_.residual_width()),
                     .logit_residual = arena.matrix(DType::kF32, max_logit_rows, info_.residual_width()),
                     .logits = arena.matrix(DType::kF32, max_logit_rows, info_.vocabulary)};
  if (tower_) memory.images.emplace(arena, tower_->config().input, max_rows);
  if (!splits_head()) return memory;
  const int parts = rank_layout().tp;
  memory.own_logits = arena.matrix(DType::kF32, max_logit_rows, head_slice(info_.vocabulary, 0, parts).count);
  memory.gathered_logits = arena.matrix(DType::kF32, parts * max_logit_rows, memory.own_logits.cols);
  return memory;
}

void Model::forward(const Batch& batch, const Caches& caches, const Activations& memory,
                    const AuxHiddenStates& aux, const ImageRows& images) const {
  if (pipeline() == nullptr) return run_layers(batch, caches, memory, aux, images);
  const Passing passing{batch.rows.size, &memory, aux.features};
  embed(batch, caches, memory, images);
  if (is_last_stage()) pass_on(passing, {});
  pass_on({}, passing);
  run_layers(batch, caches, memory, aux, images);
  if (!is_last_stage()) pass_on(passing, {});
}

void Model::embed_rows(const Forward& f, const Activations& memory, Matrix residual) const {
  const Matrix embedded = output_connection_ ? memory.embedded.first(residual.rows) : residual;
  f.enqueue(EmbedOp{*embedding_, f.batch.rows, embedded});
  if (output_connection_) f.enqueue(FillStreamsOp{embedded, residual});
  if (info_.embedding_scale != 1) f.enqueue(ScaleAddOp{residual, info_.embedding_scale, residual, 0});
}

void Model::embed(const Batch& batch, const Caches& caches, const Activations& memory,
                  const ImageRows& images) const {
  if (!is_last_stage()) return;
  const Forward f{stack_, memory.workspace, caches, batch};
  if (memory.images && images.runs.size > 0) memory.images->replace_placeholders(f, images);
  embed_rows(f, memory, memory.residual.first(batch.rows.size));
}

void Model::pass_on(const Passing& leaving, const Passing& arriving) const {
  const auto shift = [&](const auto& matrix_of, bool follows_embedding) {
    const auto part = [&](const Passing& batch, bool is_embedded) {
      const Matrix matrix =
          batch.rows > 0 && (follows_embedding || !is_embedded) ? matrix_of(batch) : Matrix{};
      return matrix.first(matrix.data != nullptr ? batch.rows : 0);
    };
    pipeline()->ring().shift(part(leaving, is_last_stage()), part(arriving, pipeline()->stage() == 0));
  };
  shift([](const Passing& batch) { return batch.memory->residual; }, true);
  shift([](const Passing& batch) { return batch.features; }, false);
  if (info_.rereads_embedding) shift([](const Passing& batch) { return batch.memory->embedded; }, false);
}

void Model::run_layers(const Batch& batch, const Caches& caches, const Activations& memory,
                       const AuxHiddenStates& aux, const ImageRows& images) const {
  const std::optional<ContextParallel>& context = memory.workspace.context;
  // Ranks that hold the same weights must observe the same rows, or they would refit them differently.
  const bool splits = context && !is_drafter() && !stack_.is_observed() && ranks()->round().has_prefill &&
                      context->can_split(batch.rows.size);
  Forward f{stack_, memory.workspace, caches, splits ? context->split(batch) : batch};
  const ContextParallel* split = f.context();
  const Matrix residual = (split != nullptr ? split->residual : memory.residual).first(f.batch.rows.size);
  std::optional<ImageInput> image_input = images.runs.size > 0 ? memory.images : std::nullopt;
  const auto after_layers = [&](int layers) {
    if (image_input) image_input->place(f, layers, residual);
    for (int i = 0; i < std::ssize(aux.layers); ++i) {
      if (aux.layers[i] != layers) continue;
      const Matrix part =
          aux.features.first(batch.rows.size).part(i, aux.keeps_streams ? residual.cols : info_.hidden);
      if (part.cols < residual.cols) {
        f.enqueue(MeanStreamsOp{residual, part});
      } else {
        split != nullptr ? split->restore(residual, part) : f.enqueue(CopyRowsOp{residual, part});
      }
    }
  };

  f.begin_pass(is_drafter() ? Pass::Kind::kDraft : Pass::Kind::kTarget);
  f.fill_rope_tables(f.batch.rows);
  f.map_to_own_blocks();
  if (image_input) image_input->find_rows(f, images);
  if (pipeline() == nullptr) embed_rows(f, memory, residual);
  const int first_layer = stack_.options().first_layer;
  if (first_layer == 0) after_layers(0);
  f.embedded = pipeline() != nullptr ? memory.embedded.first(residual.rows) : residual;
  if (info_.rereads_embedding && pipeline() != nullptr && first_layer == 0)
    f.enqueue(CopyRowsOp{residual, f.embedded});
  // In prefill, the last layer skips what no logit row needs. Not so if a drafter reads all final hidden
  // states, nor with several ranks, whose expert exchange has a fixed number of rows.
  const bool keeps_few = 2 * batch.logit_rows.size < batch.rows.size && ranks() == nullptr &&
                         is_last_stage() && std::ranges::count(aux.layers, info_.num_layers) == 0;
  const Matrix kept = memory.logit_residual.first(batch.logit_rows.size);
  for (int i = 0; i < std::ssize(layers_); ++i) {
    if (keeps_few && i + 1 == std::ssize(layers_)) {
      forward_logit_rows(*layers_[i], f, residual, kept);
    } else {
      layers_[i]->forward(f, residual);
    }
    after_layers(first_layer + i + 1);
  }

  if (batch.logit_rows.size == 0 || !is_last_stage()) return;
  if (split != nullptr) split->restore(residual, memory.residual);
  const Matrix normed = f[final_norm_.output()].first(batch.logit_rows.size);
  norm_logit_rows(f, keeps_few ? kept : memory.residual,
                  keeps_few ? RowMap{} : RowMap{.from = batch.logit_rows}, memory, normed);
  compute_logits(normed, memory);
}

void Model::norm_logit_rows(const Forward& f, Matrix residual, RowMap rows, const Activations& memory,
                            Matrix normed) const {
  if (!output_connection_) return f.enqueue(RmsNormOp{residual, final_norm(), normed, rows});
  const Matrix streams = memory.logit_residual.first(normed.rows);
  if (rows.from.data != nullptr) f.enqueue(CopyRowsOp{residual, streams, rows});
  const Matrix mixture = output_connection_->read(f, streams);
  lacks_final_norm_ ? f.enqueue(CopyRowsOp{mixture, normed})
                    : f.enqueue(RmsNormOp{mixture, final_norm(), normed});
}

void Model::compute_logits(Matrix normed, const Activations& memory) const {
  const Matrix logits = memory.logits.first(normed.rows);
  const Matrix own = splits_head() ? memory.own_logits.first(normed.rows) : logits;
  stack_.enqueue(MatmulOp{normed, *head_, own.columns(0, head_->cols)});
  if (splits_head())
    backend().enqueue(ConcatGroupsOp{ranks()->tensor().all_gather(own, memory.gathered_logits), logits});
  if (info_.logit_scale != 1) backend().enqueue(ScaleAddOp{logits, info_.logit_scale, logits, 0});
  if (info_.logit_softcap > 0) backend().enqueue(SoftcapOp{logits, info_.logit_softcap});
}

void Model::forward_idle(const Activations& memory) const {
  // A drafter's idle pass has begun already, since Ranks::begin_pass() calls it.
  if (!is_drafter()) Forward{stack_, memory.workspace, {}}.begin_pass(Pass::Kind::kTarget);
  serve_other_replicas(stack_, memory.workspace);
}

}  // namespace forerun
