#include "draft/model_drafter.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "draft/neural_drafter.h"

namespace forerun {
namespace {

// The most unread tokens of a sequence that SmallerDrafter's first pass prefills. A GPU pads to this.
int rows_to_read(const Backend& backend) { return backend.traits().runs_ahead() ? 8 : kMaxNodes; }

std::vector<int> count_up(int size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Drafts with a whole model, on the target's KV.
class SelfDrafter : public NeuralDrafter {
 public:
  // It drafts only token ids below `tokens`.
  SelfDrafter(const Model& model, int tokens, Arena arena, const RoundSizes& sizes, bool with_lookup,
              int rows = 0)
      : NeuralDrafter(model.backend(), std::move(arena), sizes, with_lookup, 1),
        model_(model),
        activations_(model.make_activations(arena_, std::max(rows, level_rows_), level_rows_,
                                            sizes.max_length, sizes.logit_rows)),
        parents_(arena_.span<int>(model.info().recurrent_layers > 0 ? level_rows_ + sizes.logit_rows : 0)),
        numbers_(arena_.copy_of(count_up(std::max(level_rows_, tokens)))),
        logits_(activations_.logits.columns(0, tokens)) {}

  void forward_idle() override { model_.forward_idle(activations_); }

 protected:
  // Recurrent layers keep the inputs of every row of all levels, which limits the depth.
  int max_depth(int seqs, int width) const override {
    return parents_.size == 0 ? kNearKeys : std::min(1 + (parents_.size / seqs - 1) / width, kNearKeys);
  }

  void draft_level(const Proposal& proposal, const Level& level) override {
    run_level(proposal.sequences, level, proposal.caches, level.depth == 1);
  }

  // With `from_state`, recurrent layers continue from their committed state, not from the level before.
  void run_level(const Sequences& sequences, const Level& level, const Caches& caches, bool from_state) {
    Batch batch = level.batch;
    batch.logit_rows = numbers_.first(batch.rows.size);
    if (parents_.size > 0) {
      batch.ancestry = {parents_, from_state ? 0 : end_of_level_, true};
      backend_.enqueue(LinkLevelOp{level.sources.first(batch.rows.size), from_state ? -1 : first_of_level_,
                                   batch.ancestry});
      first_of_level_ = batch.ancestry.first;
      end_of_level_ = first_of_level_ + batch.rows.size;
    }
    model_.forward(batch, caches, activations_, {});
    const DraftTopKOp top_k = top_k_op(sequences, batch, logits_, numbers_);
    if (model_.is_last_stage()) backend_.enqueue(top_k);
    // Every stage grows the trees, since it lays out the next level's batch from them.
    if (const Pipeline* pipeline = model_.pipeline())
      pipeline->ring().broadcast(top_k.drafts.data,
                                 sizeof(DraftToken) * top_k.drafts.width * batch.rows.size);
  }

  const Model& model_;
  Activations activations_;
  DeviceSpan<int> parents_;
  int first_of_level_ = 0;  // the previous level's range in parents_
  int end_of_level_ = 0;
  DeviceSpan<int> numbers_;  // 0, 1, 2, ...: the identity map, for logit rows and for token ids
  Matrix logits_;
};

// Drafts with a smaller model, which has its own KV. Its first pass of a round also prefills the tokens that
// were accepted since the last one.
class SmallerDrafter final : public SelfDrafter {
 public:
  SmallerDrafter(const Model& model, int tokens, Arena arena, const RoundSizes& sizes, bool with_lookup)
      : SelfDrafter(model, tokens, std::move(arena), sizes, with_lookup, sizes.rows),
        caches_(model.stack().allocate_caches(arena_, {sizes.blocks, sizes.slots})),
        batch_(make_batch(arena_, sizes.seqs, sizes.rows)),
        totals_(arena_.span<BatchTotals>(1)),
        logit_rows_(arena_.span<int>(sizes.seqs)),
        root_logits_(arena_.span<int>(sizes.seqs)),
        known_(arena_.span<int>(sizes.slots)) {}

  void admit(int slot, std::span<const Token> tokens, const Sampling& sampling,
             const TreeShape& shape) override {
    SelfDrafter::admit(slot, tokens, sampling, shape);
    const int none = 0;
    backend_.upload(known_.data + slot, &none, sizeof none);
  }

  void catch_up(const Proposal& proposal, int tokens) override {
    for (; tokens > 0; tokens -= batch_.rows.size)
      read_tokens(proposal, std::min(tokens, batch_.rows.size), false);
  }

 private:
  void draft_level(const Proposal& proposal, const Level& level) override {
    if (level.depth > 1) return run_level(proposal.sequences, level, caches_, level.depth == 2);
    read_tokens(proposal, std::min(rows_to_read(backend_) * proposal.seqs.size, batch_.rows.size), true);
    DraftTopKOp op = top_k_op(proposal.sequences, level.batch, logits_, numbers_);
    op.logit_rows = root_logits_;
    backend_.enqueue(op);
  }

  void read_tokens(const Proposal& proposal, int rows, bool with_root) {
    const int seqs = proposal.seqs.size;
    const DeviceSpan<SequenceRows> runs = batch_.runs.first(seqs);
    backend_.enqueue(CountUnreadTokensOp{proposal.sequences, proposal.seqs, known_, with_root, rows, runs});
    backend_.enqueue(PlaceRowsOp{runs, totals_});
    backend_.enqueue(MarkTokensReadOp{runs, known_, root_logits_});
    const BatchTotals used =
        backend_.traits().runs_ahead() ? BatchTotals{rows, with_root ? seqs : 0} : totals_[0];
    if (used.rows == 0) return;
    Batch batch = part_of(batch_, proposal.sequences, seqs, used.rows);
    batch.logit_rows = logit_rows_.first(used.logits);
    batch.prefill_rows = with_root ? 0 : used.rows;
    backend_.enqueue(BuildBatchOp{proposal.sequences, proposal.trees, totals_, batch});
    model_.forward(batch, caches_, activations_, {});
  }

  Caches caches_;
  Batch batch_;
  DeviceSpan<BatchTotals> totals_;
  DeviceSpan<int> logit_rows_;
  DeviceSpan<int> root_logits_;
  DeviceSpan<int> known_;  // for each slot, the tokens in this drafter's KV
};

class WholeModel final : public DraftModel {
 public:
  WholeModel(const Model& target, const DecoderSpec& spec, Tensors& tensors, const ModelOptions& options)
      : target_(target),
        model_(target.backend(), spec, tensors, {}, options),
        is_self_(options.original != nullptr),
        tokens_(std::min(spec.config.vocabulary, target.info().vocabulary)) {}

  std::string name() const override { return is_self_ ? "self" : "model"; }
  std::size_t bytes() const override { return model_.bytes(); }

  std::string describe() const override {
    return fmt::format("  {}\n  {} bits a weight, on {} KV\n", model_.info().describe(), model_.head()->bits,
                       is_self_ ? "the model's" : "its own");
  }

  DraftProfile profile() const override {
    DraftProfile profile =
        autoregressive_profile(target_, model_.info(), static_cast<std::size_t>(model_.step_cost()));
    profile.reads = is_self_ ? 0 : rows_to_read(target_.backend());
    return profile;
  }

  std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const override {
    if (is_self_) return std::make_unique<SelfDrafter>(model_, tokens_, std::move(arena), sizes, with_lookup);
    return std::make_unique<SmallerDrafter>(model_, tokens_, std::move(arena), sizes, with_lookup);
  }

 private:
  const Model& target_;
  Model model_;
  bool is_self_;
  int tokens_;  // its own vocabulary, without the padding to the target's
};

}  // namespace

std::unique_ptr<DraftModel> make_self_drafter(const Model& target, Tensors& target_tensors,
                                              const DraftOptions& options) {
  ModelOptions own = target.options();
  own.precision = options.precision;
  own.tables.reset();
  own.max_window = options.max_window;
  own.original = &target;
  own.measure_importances = options.measure_importances;
  return std::make_unique<WholeModel>(target, target.spec(), target_tensors, own);
}

std::size_t self_drafter_bytes(const Model& target, Precision precision) {
  const WeightSource group{.outputs = 1, .inputs = kGroupInputs, .precision = precision};
  const ModelInfo& info = target.info();
  const RankLayout layout = target.rank_layout();
  const std::int64_t parameters = (info.dense_parameters + info.head_parameters()) / layout.tp +
                                  info.experts * info.expert_parameters / layout.ranks();
  return parameters / target.stages() / kGroupInputs * group.bytes();
}

std::unique_ptr<DraftModel> make_model_drafter(const Model& target, const DecoderSpec& spec, Tensors& tensors,
                                               const DraftOptions& options) {
  return std::make_unique<WholeModel>(target, spec, tensors,
                                      ModelOptions{.precision = options.precision,
                                                   .vocabulary = target.info().vocabulary,
                                                   .max_window = options.max_window});
}

}  // namespace forerun
