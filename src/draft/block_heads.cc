#include "draft/block_heads.h"

namespace forerun {

BlockHeads::BlockHeads(const BlockModel& model, Arena& arena, int max_rows)
    : model_(model), backend_(model.target.backend()) {
  const BlockConfig& config = model.config;
  const DType type = backend_.traits().activations;
  joined_ = arena.matrix(type, max_rows, round_up(config.shape.hidden, kStrideUnit) + config.rank);
  if (model.confidence) confidences_ = arena.matrix(DType::kF32, max_rows, 1);
  if (!model.successors) return;
  embedded_ = arena.matrix(DType::kF32, max_rows, config.rank);
  biases_ = arena.matrix(DType::kF32, max_rows, model.successors->cols);
  if (model.mixer) projected_ = arena.matrix(DType::kF32, max_rows, model.mixer->weight().cols);
  if (config.markov != Markov::kRnn) return;
  recurrent_ = arena.matrix(type, max_rows, model.mixer->weight().inputs);
  for (Matrix& state : states_) state = arena.matrix(DType::kF32, max_rows, config.rank);
}

void BlockHeads::run(Matrix outputs, int depth, DeviceSpan<int> parents, DraftTopKOp& op) const {
  const BlockConfig& config = model_.config;
  const int rows = op.batch.rows.size;
  const Matrix joined = joined_.first(rows);
  const Matrix embedded = embedded_.first(rows);
  const Matrix before = joined.columns(round_up(outputs.cols, kStrideUnit), config.rank);
  if (model_.confidence || model_.mixer)
    backend_.enqueue(CopyRowsOp{outputs, joined.columns(0, outputs.cols), {.from = op.logit_rows}});
  if (model_.successors) {
    backend_.enqueue(EmbedOp{*model_.predecessors, op.batch.rows, embedded});
    backend_.enqueue(CopyRowsOp{embedded, before});
  }
  if (model_.confidence) {
    op.confidences = confidences_.first(rows);
    backend_.enqueue(MatmulOp{joined.columns(0, model_.confidence->weight().inputs),
                              model_.confidence->weight(), op.confidences});
  }
  if (model_.mixer) {
    const Matrix input = config.markov == Markov::kRnn ? recur(outputs, depth, parents, op)
                                                       : joined.columns(0, model_.mixer->weight().inputs);
    backend_.enqueue(MatmulOp{input, model_.mixer->weight(), projected_.first(rows)});
    backend_.enqueue(MarkovMixOp{config.markov, embedded, projected_, states_[depth % 2]});
    backend_.enqueue(CopyRowsOp{embedded, before});
  }
  if (!model_.successors) return;
  op.biases = biases_.first(rows);
  op.candidates = config.candidates;
  backend_.enqueue(MatmulOp{before, *model_.successors, op.biases});
}

Matrix BlockHeads::recur(Matrix outputs, int depth, DeviceSpan<int> parents, const DraftTopKOp& op) const {
  const int rank = model_.config.rank;
  const Matrix input = recurrent_.first(op.batch.rows.size);
  const Matrix state = states_[depth % 2].first(input.rows);
  if (depth == 1) {
    backend_.enqueue(CopyRowsOp{states_[2], state});
  } else {
    backend_.enqueue(CopyRowsOp{states_[1 - depth % 2], state, {.from = parents}});
  }
  backend_.enqueue(CopyRowsOp{state, input.part(0, rank)});
  backend_.enqueue(CopyRowsOp{embedded_, input.part(1, rank)});
  backend_.enqueue(CopyRowsOp{
      outputs, input.columns(2 * round_up(rank, kStrideUnit), outputs.cols), {.from = op.logit_rows}});
  return input;
}

}  // namespace forerun
