// Grows trees with a BlockModel, and injects the target's streams into its KV.
#include <algorithm>
#include <utility>

#include "draft/block_heads.h"
#include "draft/block_model.h"
#include "draft/committed_rows.h"
#include "draft/neural_drafter.h"

namespace forerun {
namespace {

int ring_blocks(const BlockConfig& config) {
  return ceil_div(config.ring_window() + config.size, kBlockTokens);
}

// A block table for each slot that goes round and round the slot's own ring.
DeviceTable<int> make_rings(Arena& arena, const BlockConfig& config, const RoundSizes& sizes) {
  if (config.ring_window() == 0) return {};
  const int width = ceil_div(sizes.max_length + config.size, kBlockTokens);
  std::vector<int> blocks(std::size_t{1} * sizes.slots * width);
  for (int i = 0; i < std::ssize(blocks); ++i)
    blocks[i] = i / width * ring_blocks(config) + i % width % ring_blocks(config);
  return {arena.copy_of(blocks).data, width};
}

class BlockDrafter final : public NeuralDrafter {
 public:
  BlockDrafter(const BlockModel& model, Arena arena, const RoundSizes& sizes, bool with_lookup)
      : NeuralDrafter(model.target.backend(), std::move(arena), sizes, with_lookup, 1),
        model_(model),
        config_(model.config),
        block_rows_(sizes.seqs * config_.size),
        memory_(arena_, model.layers, std::max(sizes.rows, block_rows_), sizes.max_length + config_.size),
        rings_(make_rings(arena_, config_, sizes)),
        caches_(model.layers.layout.allocate(
            arena_, {rings_.width > 0 ? sizes.slots * ring_blocks(config_) : sizes.blocks})),
        committed_(arena_, sizes, model.fusion->inputs),
        heads_(model, arena_, level_rows_),
        causal_(make_batch(arena_, sizes.seqs, block_rows_)),
        whole_(make_batch(arena_, sizes.seqs, block_rows_)),
        logit_rows_(arena_.span<int>(level_rows_)),
        taps_(arena_.matrix(backend_.traits().activations, sizes.rows, model.fusion->inputs)),
        stream_(arena_.matrix(DType::kF32, memory_.normed.rows, config_.shape.hidden)),
        logits_(arena_.matrix(DType::kF32, block_rows_, model.vocabulary.tokens.size)) {
    if (config_.conv_taps == 0) return;
    unconvolved_ = arena_.matrix(DType::kF32, block_rows_, stream_.cols);
    convolved_ = arena_.matrix(DType::kF32, block_rows_, stream_.cols);
    kernels_ = arena_.matrix(DType::kF32, block_rows_, model.convolutions[0][0].projection->cols);
  }

  AuxHiddenStates taps() const override { return {config_.taps, committed_.features}; }

  void observe(const Observation& observation) override { inject(collect(observation, 0)); }

  // A ring's rows would meet in their cells.
  bool can_postpone() const override { return rings_.width == 0; }
  void postpone(const Observation& observation) override {
    if (waiting_ + observation.batch.rows.size > taps_.rows) settle();
    waiting_ += collect(observation, waiting_);
    if (waiting_ >= backend_.traits().cheap_rows) settle();
  }
  void settle() override {
    if (waiting_ > 0) inject(std::exchange(waiting_, 0));
  }

 private:
  // Lays out the committed rows and their taps from row `first` on, and returns their number.
  int collect(const Observation& observation, int first) {
    const Batch batch = committed_.lay_out(
        backend_,
        {in_own_blocks(observation.sequences), observation.batch, observation.trees, observation.outcomes},
        false, first);
    if (rings_.width > 0) backend_.enqueue(MaskOldRowsOp{batch, config_.ring_window()});
    const Matrix taps = taps_.from(first).first(batch.rows.size);
    const int width = model_.target.config().hidden;
    for (int i = 0; i < std::ssize(config_.taps); ++i)
      backend_.enqueue(
          CopyRowsOp{committed_.features.part(i, width), taps.part(i, width), {.from = committed_.sources}});
    return taps.rows;
  }

  void inject(int rows) {
    const Batch batch = committed_.first(rows);
    const Matrix fused = stream_.first(rows);
    const Matrix context = memory_.normed.first(rows);
    model_.layers.fill_rotations(batch, memory_);
    backend_.enqueue(MatmulOp{taps_.first(rows), *model_.fusion, fused});
    backend_.enqueue(RmsNormOp{fused, model_.context_norm, context});
    for (int layer = 0; layer < model_.layers.size(); ++layer)
      model_.layers.store(layer, context, batch, caches_, memory_);
  }

  Sequences in_own_blocks(Sequences sequences) const {
    if (rings_.width > 0) sequences.blocks = rings_;
    return sequences;
  }

  int max_depth(int, int) const override { return model_.deepest(); }
  bool expansion_is_free() const override { return true; }

  int guess(const Proposal& proposal, const Level& level) override {
    if (level.depth == 1) run_blocks(proposal);
    const int step = config_.shifted ? level.depth - 1 : level.depth;
    backend_.enqueue(MapBlockRowsOp{level.batch.rows, config_.size, step, logit_rows_});
    DraftTopKOp job = guess_job(proposal.sequences, level.batch, logits_, model_.vocabulary.tokens);
    job.logit_rows = logit_rows_;
    heads_.run(stream_, level.depth, level.sources, job);
    backend_.enqueue(job);
    return 0;
  }

  // Leaves the normed outputs in stream_, and their logits in logits_.
  void run_blocks(const Proposal& proposal) {
    const Layers& layers = model_.layers;
    const Matrix stream = stream_.first(proposal.seqs.size * config_.size);
    const Matrix normed = memory_.normed.first(stream.rows);
    const Sequences sequences = in_own_blocks(proposal.sequences);
    const Batch causal = part_of(causal_, sequences, proposal.seqs.size, stream.rows);
    Batch whole = part_of(whole_, sequences, proposal.seqs.size, stream.rows);
    whole.runs = causal.runs;
    backend_.enqueue(BuildBlockBatchOp{sequences, proposal.seqs, proposal.trees, config_.mask_token,
                                       config_.size, config_.moving_edge, causal, whole});
    layers.fill_rotations(causal, memory_);
    backend_.enqueue(EmbedOp{*model_.vocabulary.embedding, causal.rows, stream});
    for (int i = 0; i < model_.layers.size(); ++i) {
      add_sublayer(i, 0, stream, [&](Matrix out, Write write) {
        layers.attend(i, normed, causal, config_.causal[i] ? causal : whole, caches_, memory_, out, write);
      });
      add_sublayer(i, 1, stream,
                   [&](Matrix out, Write write) { layers.feed_forward(i, normed, memory_, out, write); });
    }
    backend_.enqueue(RmsNormOp{stream, model_.final_norm, stream});
    backend_.enqueue(CopyRowsOp{stream, normed});
    backend_.enqueue(MatmulOp{normed, *model_.vocabulary.head, logits_.first(stream.rows)});
  }

  // Half 0 of a layer is attention, and half 1 the MLP. `sublayer` reads memory_.normed.
  template <class Sublayer>
  void add_sublayer(int layer, int half, Matrix stream, Sublayer sublayer) {
    const LayerWeights& weights = model_.layers.weights[layer];
    const Norm norm = half == 0 ? weights.attention_norm : weights.mlp_norm;
    const Matrix normed = memory_.normed.first(stream.rows);
    backend_.enqueue(RmsNormOp{stream, norm, normed});
    if (config_.conv_taps == 0) return sublayer(stream, Write::kAdd);

    const BlockModel::Convolution& convolution = model_.convolutions[layer][half];
    const Matrix values = unconvolved_.first(stream.rows);
    const auto convolve = [&](int side, Matrix out) {
      const int first = side * config_.conv_taps * stream.cols;
      backend_.enqueue(BlockConvOp{values, convolution.base + first, kernels_, first / config_.conv_group,
                                   config_.conv_taps, config_.conv_group, config_.size, out, side == 1});
    };
    backend_.enqueue(MatmulOp{normed, *convolution.projection, kernels_.first(stream.rows)});
    backend_.enqueue(RmsNormOp{stream, norm, values});
    convolve(0, convolved_);
    backend_.enqueue(CopyRowsOp{convolved_, normed});
    sublayer(values, Write::kStore);
    convolve(1, stream);
  }

  const BlockModel& model_;
  const BlockConfig& config_;
  int block_rows_;
  LayerMemory memory_;
  DeviceTable<int> rings_;
  Caches caches_;
  CommittedRows committed_;
  BlockHeads heads_;
  Batch causal_;
  Batch whole_;
  DeviceSpan<int> logit_rows_;
  Matrix taps_;
  Matrix stream_;
  Matrix logits_;
  Matrix unconvolved_;
  Matrix convolved_;
  Matrix kernels_;
  int waiting_ = 0;  // rows that are collected and not injected
};

}  // namespace

std::unique_ptr<Drafter> BlockModel::start(Arena arena, const RoundSizes& sizes, bool with_lookup) const {
  return std::make_unique<BlockDrafter>(*this, std::move(arena), sizes, with_lookup);
}

}  // namespace forerun
