// Grows trees with a BlockModel, and injects the target's hidden states into its KV.
#include <algorithm>
#include <array>
#include <utility>

#include "draft/block_model.h"
#include "draft/committed_rows.h"
#include "draft/neural_drafter.h"

namespace forerun {
namespace {

int ring_blocks(const BlockModel& model) {
  return ceil_div(model.ring_window() + model.config.size, kBlockTokens);
}

// A block table for each slot that cycles through the slot's own ring of blocks.
DeviceTable<int> make_rings(Arena& arena, const BlockModel& model, const RoundSizes& sizes) {
  if (model.ring_window() == 0) return {};
  const int width = ceil_div(sizes.max_length + model.config.size, kBlockTokens);
  std::vector<int> blocks(std::size_t{1} * sizes.slots * width);
  for (int i = 0; i < std::ssize(blocks); ++i)
    blocks[i] = i / width * ring_blocks(model) + i % width % ring_blocks(model);
  return {arena.copy_of(blocks).data, width};
}

// Runs a block drafter's Markov and confidence heads for the nodes of one level.
class BlockHeads {
 public:
  BlockHeads(const BlockModel& model, Arena& arena, int max_rows)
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

  // Fills in the op's biases and confidences. op.logit_rows gives each node's row in `outputs`, and
  // `parents` its parent's row in the previous level.
  void run(Matrix outputs, int depth, DeviceSpan<int> parents, DraftTopKOp& op) const {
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

 private:
  Matrix recur(Matrix outputs, int depth, DeviceSpan<int> parents, const DraftTopKOp& op) const {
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

  const BlockModel& model_;
  Backend& backend_;
  Matrix embedded_;
  Matrix joined_;                 // the block's output beside the embedding
  Matrix recurrent_;              // the RNN head's input: its state, the embedding and the block's output
  std::array<Matrix, 3> states_;  // the levels alternate between two, and the third stays zero
  Matrix projected_;
  Matrix biases_;
  Matrix confidences_;
};

class BlockDrafter final : public NeuralDrafter {
 public:
  BlockDrafter(const BlockModel& model, Arena arena, const RoundSizes& sizes, bool with_lookup)
      : NeuralDrafter(model.target.backend(), std::move(arena), sizes, with_lookup, 1),
        model_(model),
        config_(model.config),
        block_rows_(sizes.seqs * config_.size),
        workspace_(arena_, model.stack,
                   {config_.shape.hidden, std::max(sizes.rows, block_rows_), sizes.max_length + config_.size,
                    block_rows_}),
        rings_(make_rings(arena_, model, sizes)),
        caches_(model.stack.allocate_caches(
            arena_, {rings_.width > 0 ? sizes.slots * ring_blocks(model) : sizes.blocks})),
        committed_(arena_, sizes, model.fusion->weight().inputs),
        heads_(model, arena_, level_rows_),
        causal_(make_batch(arena_, sizes.seqs, block_rows_)),
        whole_(make_batch(arena_, sizes.seqs, block_rows_)),
        logit_rows_(arena_.span<int>(level_rows_)),
        aux_(arena_.matrix(backend_.traits().activations, sizes.rows, model.fusion->weight().inputs)),
        residual_(arena_.matrix(DType::kF32, std::max(sizes.rows, block_rows_), config_.shape.hidden)),
        streams_(model.output_connection
                     ? arena_.matrix(DType::kF32, block_rows_, config_.shape.residual_width())
                     : residual_),
        logits_(arena_.matrix(DType::kF32, block_rows_, model.vocabulary.tokens.size)) {}

  std::vector<CacheRegion> regions() const override {
    return rings_.width > 0 ? std::vector<CacheRegion>() : caches_.regions;
  }

  AuxHiddenStates aux_hidden_states() const override { return {config_.aux_layers, committed_.features}; }

  void observe(const Observation& observation) override { inject(collect(observation, 0)); }

  void forward_idle() override { serve_other_replicas(model_.stack, workspace_); }

  // In a ring buffer, two postponed rows could map to the same cell.
  bool can_postpone() const override { return rings_.width == 0; }
  void postpone(const Observation& observation) override {
    if (waiting_ + observation.batch.rows.size > aux_.rows) settle();
    waiting_ += collect(observation, waiting_);
    if (waiting_ >= backend_.traits().cheap_rows) settle();
  }
  void settle() override {
    if (waiting_ > 0) inject(std::exchange(waiting_, 0));
  }

 private:
  // Lays out the committed rows and their hidden states from row `first` on, and returns their number.
  int collect(const Observation& observation, int first) {
    const Batch batch = committed_.lay_out(
        backend_,
        {in_own_blocks(observation.sequences), observation.batch, observation.trees, observation.outcomes},
        false, first);
    if (rings_.width > 0) backend_.enqueue(MaskOldRowsOp{batch, model_.ring_window()});
    const Matrix aux = aux_.from(first).first(batch.rows.size);
    const int width = model_.target.info().hidden;
    for (int i = 0; i < std::ssize(config_.aux_layers); ++i)
      backend_.enqueue(
          CopyRowsOp{committed_.features.part(i, width), aux.part(i, width), {.from = committed_.sources}});
    return aux.rows;
  }

  void inject(int rows) {
    const Forward f{model_.stack, workspace_, caches_, committed_.first(rows)};
    f.fill_rope_tables(f.batch.rows);
    const Matrix context = model_.context_norm(f, (*model_.fusion)(f, aux_.first(rows), residual_));
    for (const auto& layer : model_.layers) layer->store_kv(f, context);
  }

  Sequences in_own_blocks(Sequences sequences) const {
    if (rings_.width > 0) sequences.blocks = rings_;
    return sequences;
  }

  int max_depth(int, int) const override { return model_.deepest(); }
  bool expansion_is_free() const override { return true; }

  void draft_level(const Proposal& proposal, const Level& level) override {
    if (level.depth == 1) run_blocks(proposal);
    const int step = config_.shifted ? level.depth - 1 : level.depth;
    backend_.enqueue(MapBlockRowsOp{level.batch.rows, config_.size, step, logit_rows_});
    DraftTopKOp op = top_k_op(proposal.sequences, level.batch, logits_, model_.vocabulary.tokens);
    op.logit_rows = logit_rows_;
    heads_.run(residual_, level.depth, level.sources, op);
    backend_.enqueue(op);
  }

  // Runs the drafter's one pass. It leaves the logits in logits_, and the heads' inputs in residual_. Those
  // are normed, except in DeepSeek-V4's drafter.
  void run_blocks(const Proposal& proposal) {
    const Matrix residual = residual_.first(proposal.seqs.size * config_.size);
    const Sequences sequences = in_own_blocks(proposal.sequences);
    const Batch causal = part_of(causal_, sequences, proposal.seqs.size, residual.rows);
    Batch whole = part_of(whole_, sequences, proposal.seqs.size, residual.rows);
    whole.runs = causal.runs;
    backend_.enqueue(BuildBlockBatchOp{sequences, proposal.seqs, proposal.trees, config_.mask_token,
                                       config_.size, config_.moving_edge, causal, whole});
    Forward f{model_.stack, workspace_, caches_, causal};
    const Matrix streams = streams_.first(residual.rows);
    f.begin_pass(Pass::Kind::kDraft);
    f.fill_rope_tables(causal.rows);
    f.enqueue(EmbedOp{*model_.vocabulary.embedding, causal.rows, residual});
    if (model_.output_connection) f.enqueue(FillStreamsOp{residual, streams});
    for (int i = 0; i < std::ssize(model_.layers); ++i) {
      f.visible = config_.causal[i] ? &causal : &whole;
      model_.layers[i]->forward(f, streams);
    }
    const Matrix normed = f[model_.final_norm.output()].first(residual.rows);
    if (model_.output_connection) {
      f.enqueue(CopyRowsOp{model_.output_connection->read(f, streams), residual});
      model_.final_norm(f, residual);
    } else {
      model_.final_norm.in_place(f, residual);
      f.enqueue(CopyRowsOp{residual, normed});
    }
    f.enqueue(MatmulOp{normed, *model_.vocabulary.head, logits_.first(residual.rows)});
  }

  const BlockModel& model_;
  const BlockConfig& config_;
  int block_rows_;
  Workspace workspace_;
  DeviceTable<int> rings_;
  Caches caches_;
  CommittedRows committed_;
  BlockHeads heads_;
  Batch causal_;
  Batch whole_;
  DeviceSpan<int> logit_rows_;
  Matrix aux_;
  Matrix residual_;
  Matrix streams_;  // the same as residual_, unless the layers have hyper-connections
  Matrix logits_;
  int waiting_ = 0;  // rows that are collected and not yet injected
};

}  // namespace

std::unique_ptr<Drafter> BlockModel::start(Arena arena, const RoundSizes& sizes, bool with_lookup) const {
  return std::make_unique<BlockDrafter>(*this, std::move(arena), sizes, with_lookup);
}

}  // namespace forerun
