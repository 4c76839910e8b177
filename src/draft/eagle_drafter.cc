// Grows trees with an EagleModel, and keeps its KV in step with the committed tokens.
#include <algorithm>
#include <array>
#include <utility>

#include "draft/committed_rows.h"
#include "draft/eagle_model.h"
#include "draft/neural_drafter.h"

namespace forerun {
namespace {

class EagleDrafter final : public NeuralDrafter {
 public:
  EagleDrafter(const EagleModel& model, Arena arena, const RoundSizes& sizes, bool with_lookup)
      : NeuralDrafter(model.target().backend(), std::move(arena), sizes, with_lookup, 0),
        model_(model),
        activations_(
            model.make_activations(arena_, std::max(sizes.rows, level_rows_), level_rows_, sizes.max_length)),
        caches_(model.stack().allocate_caches(arena_, {sizes.blocks})),
        committed_(arena_, sizes, model.feature_width()),
        roots_(arena_.matrix(DType::kF32, sizes.slots, model.config().shape.residual_width())),
        masks_(make_batch(arena_, sizes.seqs, level_rows_)),
        mask_sources_(arena_.span<int>(level_rows_)) {
    for (Matrix& residual : residuals_)
      residual = arena_.matrix(DType::kF32, activations_.embedded.rows, roots_.cols);
  }

  AuxHiddenStates aux_hidden_states() const override {
    return {model_.config().aux_layers, committed_.features, model_.has_streams()};
  }

  std::vector<CacheRegion> regions() const override { return caches_.regions; }

  void observe(const Observation& observation) override {
    const Batch batch = committed_.lay_out(backend_, observation, true);
    const Matrix residual = residuals_[0].first(batch.rows.size);
    model_.read_target(committed_.features, committed_.sources, residual, activations_);
    backend_.enqueue(CopyRowsOp{residual, roots_, {.to = committed_.last_slots.first(residual.rows)}});
    model_.forward(batch, caches_, residual, activations_, /*only_store=*/true);
  }

  void forward_idle() override { serve_other_replicas(model_.stack(), activations_.workspace); }

 private:
  int max_depth(int seqs, int) const override {
    return model_.config().is_parallel() ? std::min(level_rows_ / seqs + 1, kNearKeys) : kNearKeys;
  }

  // P-EAGLE drafts every depth after the first in one pass over mask tokens.
  int mask_steps(const Level& level) const override {
    return model_.config().is_parallel() && level.depth > 1 ? level.last_depth - 1 : 0;
  }

  void draft_level(const Proposal& proposal, const Level& level) override {
    if (model_.config().is_parallel() && level.depth > 1) {
      if (level.depth == 2) draft_in_parallel(proposal, mask_steps(level));
      return;
    }
    const Matrix residual = residuals_[level.depth % 2].first(level.batch.rows.size);
    if (level.depth == 1) {
      backend_.enqueue(CopyRowsOp{roots_, residual, {.from = level.sources}});
    } else {
      model_.read_parents(residuals_[1 - level.depth % 2], level.sources, residual);
    }
    run(proposal.sequences, level.batch, residual);
  }

  void draft_in_parallel(const Proposal& proposal, int steps) {
    const Batch batch = part_of(masks_, proposal.sequences, proposal.seqs.size, proposal.seqs.size * steps);
    const Matrix residual = residuals_[0].first(batch.rows.size);
    backend_.enqueue(BuildMaskBatchOp{proposal.sequences, proposal.seqs, proposal.trees,
                                      model_.config().mask_token, steps, batch, mask_sources_});
    model_.read_target(model_.mask_features(), mask_sources_, residual, activations_);
    run(proposal.sequences, batch, residual);
  }

  void run(const Sequences& sequences, const Batch& batch, Matrix residual) {
    model_.forward(batch, caches_, residual, activations_);
    backend_.enqueue(
        top_k_op(sequences, batch, model_.predict(caches_, residual, activations_), model_.tokens()));
  }

  const EagleModel& model_;
  EagleActivations activations_;
  Caches caches_;
  CommittedRows committed_;
  Matrix roots_;                     // for each slot, the hidden state of its last committed row
  std::array<Matrix, 2> residuals_;  // the levels of a tree alternate between these
  Batch masks_;
  DeviceSpan<int> mask_sources_;
};

}  // namespace

std::unique_ptr<Drafter> EagleModel::start(Arena arena, const RoundSizes& sizes, bool with_lookup) const {
  return std::make_unique<EagleDrafter>(*this, std::move(arena), sizes, with_lookup);
}

}  // namespace forerun
