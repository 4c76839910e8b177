// Grows trees with an AssistantModel.
#include <utility>

#include "draft/assistant_model.h"
#include "draft/committed_rows.h"
#include "draft/neural_drafter.h"

namespace forerun {
namespace {

// Computes logits only for the tokens of each row's likeliest clusters, by routing rows as an MoE layer does.
class ClusterHead {
 public:
  ClusterHead(const AssistantModel& model, Arena& arena, DType activations, int rows)
      : model_(model),
        scores_(arena.matrix(DType::kF32, rows, model.clusters.experts)),
        sort_keys_(arena.table<std::uint32_t>(rows, scores_.cols)),
        group_{arena.table<ExpertChoice>(rows, model.clusters.top_k), arena.span<std::uint32_t>(scores_.cols),
               arena.span<int>(scores_.cols + 1), arena.span<int>(rows * model.clusters.top_k),
               arena.span<std::uint32_t>(1)},
        inputs_(arena.matrix(activations, group_.sources.size, model.head->inputs)),
        results_(arena.matrix(DType::kF32, group_.sources.size, model.head->cols)) {}

  void run(Backend& backend, Matrix normed, DeviceSpan<Row> rows, Matrix logits) const {
    if (!model_.centroids) return backend.enqueue(MatmulOp{normed, *model_.head, logits});
    const int places = rows.size * model_.clusters.top_k;
    SortByExpertOp group = group_;
    group.sources.size = places;
    backend.enqueue(MatmulOp{normed, model_.centroids->weight(), scores_.first(rows.size)});
    backend.enqueue(RoutedMatmulOp{
        {{model_.clusters, nullptr, rows, scores_, group.choices, sort_keys_},
         group,
         {normed, group.sources, inputs_}},
        {inputs_.first(places), *model_.head, results_.first(places), Write::kStore, {group.starts, true}}});
    backend.enqueue(ScatterClusterLogitsOp{group.choices, results_, logits});
  }

 private:
  const AssistantModel& model_;
  Matrix scores_;
  DeviceTable<std::uint32_t> sort_keys_;
  SortByExpertOp group_;
  Matrix inputs_;
  Matrix results_;
};

class AssistantDrafter final : public NeuralDrafter {
 public:
  AssistantDrafter(const AssistantModel& model, Arena arena, const RoundSizes& sizes, bool with_lookup)
      : NeuralDrafter(model.target.backend(), std::move(arena), sizes, with_lookup, 0),
        model_(model),
        width_(model.target.info().hidden),
        workspace_(arena_, model.stack, {model.shape.hidden, level_rows_, sizes.max_length}),
        committed_(arena_, sizes, width_),
        head_(model, arena_, backend_.traits().activations, level_rows_),
        seen_(make_batch(arena_, 0, level_rows_)),
        rotated_(arena_.span<Row>(level_rows_)),
        roots_(arena_.matrix(DType::kF32, sizes.slots, width_)),
        states_(arena_.matrix(DType::kF32, level_rows_, width_)),
        embedded_(arena_.matrix(DType::kF32, level_rows_, width_)),
        joined_(arena_.matrix(backend_.traits().activations, level_rows_, width_of_parts(2, width_))),
        residual_(arena_.matrix(DType::kF32, level_rows_, model.shape.hidden)),
        logits_(arena_.matrix(DType::kF32, level_rows_, model.tokens.size)) {}

  AuxHiddenStates aux_hidden_states() const override {
    return {{model_.target.info().num_layers}, committed_.features};
  }

  void observe(const Observation& observation) override {
    const int rows = committed_.lay_out(backend_, observation, false).rows.size;
    backend_.enqueue(RmsNormOp{committed_.features,
                               model_.target.final_norm(),
                               roots_,
                               {committed_.sources, committed_.last_slots.first(rows)}});
  }

 private:
  bool expansion_is_free() const override { return true; }

  void draft_level(const Proposal& proposal, const Level& level) override {
    const int rows = level.batch.rows.size;
    const Matrix embedded = embedded_.first(rows);
    const Matrix joined = joined_.first(rows);
    const Matrix residual = residual_.first(rows);
    Batch seen = part_of(seen_, proposal.sequences, 0, rows);
    seen.runs = level.batch.runs;
    backend_.enqueue(BuildRootBatchOp{level.batch, seen, rotated_});
    const Forward f{model_.stack, workspace_, proposal.caches, seen};
    f.fill_rope_tables(rotated_.first(rows));
    f.map_to_own_blocks();

    backend_.enqueue(EmbedOp{*model_.target.embedding(), seen.rows, embedded});
    backend_.enqueue(ScaleAddOp{embedded, model_.target.info().embedding_scale, embedded, 0});
    backend_.enqueue(CopyRowsOp{embedded, joined.part(0, width_)});
    backend_.enqueue(
        CopyRowsOp{level.depth == 1 ? roots_ : states_, joined.part(1, width_), {.from = level.sources}});
    (*model_.input)(f, joined, store_in(residual));
    for (const auto& layer : model_.layers) layer->forward(f, residual);
    const Matrix normed = model_.final_norm(f, residual);
    if (level.depth < level.last_depth) model_.output(f, normed, states_);
    head_.run(backend_, normed, seen.rows, logits_.first(rows));
    backend_.enqueue(top_k_op(proposal.sequences, level.batch, logits_, model_.tokens));
  }

  const AssistantModel& model_;
  int width_;
  Workspace workspace_;
  CommittedRows committed_;
  ClusterHead head_;
  Batch seen_;  // for this and rotated_, see BuildRootBatchOp
  DeviceSpan<Row> rotated_;
  Matrix roots_;   // for each slot, the target's normed hidden state of its last cached token
  Matrix states_;  // the hidden states of the level before
  Matrix embedded_;
  Matrix joined_;
  Matrix residual_;
  Matrix logits_;
};

}  // namespace

std::unique_ptr<Drafter> AssistantModel::start(Arena arena, const RoundSizes& sizes, bool with_lookup) const {
  return std::make_unique<AssistantDrafter>(*this, std::move(arena), sizes, with_lookup);
}

}  // namespace forerun
