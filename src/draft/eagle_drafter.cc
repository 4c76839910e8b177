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
        caches_(model.layers().layout.allocate(arena_, {sizes.blocks})),
        committed_(arena_, sizes, activations_.taps.cols),
        roots_(arena_.matrix(DType::kF32, sizes.slots, activations_.embedded.cols)),
        masks_(make_batch(arena_, sizes.seqs, level_rows_)),
        mask_sources_(arena_.span<int>(level_rows_)) {
    for (Matrix& stream : streams_)
      stream = arena_.matrix(DType::kF32, activations_.embedded.rows, roots_.cols);
  }

  AuxHiddenStates taps() const override { return {model_.config().taps, committed_.features}; }

  void observe(const Observation& observation) override {
    const Batch batch = committed_.lay_out(backend_, observation, true);
    const Matrix stream = streams_[0].first(batch.rows.size);
    model_.read_target(committed_.features, committed_.sources, stream, activations_);
    backend_.enqueue(CopyRowsOp{stream, roots_, {.to = committed_.last_slots.first(stream.rows)}});
    model_.forward(batch, caches_, stream, activations_, /*only_store=*/true);
  }

  void serve_idly() override { model_.layers().serve_idly(activations_.layers); }

 private:
  int max_depth(int seqs, int) const override {
    return model_.config().is_parallel() ? std::min(level_rows_ / seqs + 1, kNearKeys) : kNearKeys;
  }

  int guess(const Proposal& proposal, const Level& level) override {
    if (model_.config().is_parallel() && level.depth > 1) {
      if (level.depth == 2) guess_in_parallel(proposal, level.last_depth - 1);
      return level.last_depth - 1;
    }
    const Matrix stream = streams_[level.depth % 2].first(level.batch.rows.size);
    if (level.depth == 1) {
      backend_.enqueue(CopyRowsOp{roots_, stream, {.from = level.sources}});
    } else {
      model_.read_parents(streams_[1 - level.depth % 2], level.sources, stream);
    }
    run(proposal.sequences, level.batch, stream);
    return 0;
  }

  void guess_in_parallel(const Proposal& proposal, int steps) {
    const Batch batch = part_of(masks_, proposal.sequences, proposal.seqs.size, proposal.seqs.size * steps);
    const Matrix stream = streams_[0].first(batch.rows.size);
    backend_.enqueue(BuildMaskBatchOp{proposal.sequences, proposal.seqs, proposal.trees,
                                      model_.config().mask_token, steps, batch, mask_sources_});
    model_.read_target(model_.mask_features(), mask_sources_, stream, activations_);
    run(proposal.sequences, batch, stream);
  }

  void run(const Sequences& sequences, const Batch& batch, Matrix stream) {
    model_.forward(batch, caches_, stream, activations_);
    backend_.enqueue(guess_job(sequences, batch, model_.predict(stream, activations_), model_.tokens()));
  }

  const EagleModel& model_;
  EagleActivations activations_;
  Caches caches_;
  CommittedRows committed_;
  Matrix roots_;                   // by slot: the state of its last committed row
  std::array<Matrix, 2> streams_;  // the levels of a tree take turns
  Batch masks_;
  DeviceSpan<int> mask_sources_;
};

}  // namespace

std::unique_ptr<Drafter> EagleModel::start(Arena arena, const RoundSizes& sizes, bool with_lookup) const {
  return std::make_unique<EagleDrafter>(*this, std::move(arena), sizes, with_lookup);
}

}  // namespace forerun
