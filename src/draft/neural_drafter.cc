#include "draft/neural_drafter.h"

#include <algorithm>
#include <utility>

namespace forerun {

NeuralDrafter::NeuralDrafter(Backend& backend, Arena arena, const RoundSizes& sizes, bool with_lookup,
                             int lead)
    : backend_(backend),
      arena_(std::move(arena)),
      level_rows_(std::clamp(sizes.logit_rows, sizes.seqs, sizes.seqs * kNearKeys)),
      with_lookup_(with_lookup),
      lead_(lead),
      batch_(make_batch(arena_, sizes.seqs, level_rows_)),
      sources_(arena_.span<int>(level_rows_)),
      next_rows_(arena_.span<int>(1)),
      shapes_(arena_.span<TreeShape>(sizes.slots)),
      expansions_(arena_.span<Expansion>(sizes.seqs)),
      drafts_(arena_.table<DraftToken>(level_rows_, kMaxDraftTopK)) {}

void NeuralDrafter::admit(int slot, std::span<const Token>, const Sampling&, const TreeShape& shape) {
  backend_.upload(shapes_.data + slot, &shape, sizeof shape);
}

DraftTopKOp NeuralDrafter::top_k_op(const Sequences& sequences, const Batch& batch, Matrix logits,
                                    DeviceSpan<Token> tokens) const {
  return {sequences, batch, logits, tokens, drafts_, 2 - lead_};
}

DraftWork NeuralDrafter::propose(const Proposal& proposal) {
  const auto& [sequences, all_seqs, trees, control, bounds, caches] = proposal;
  if (with_lookup_) backend_.enqueue(LookupOp{sequences, all_seqs, trees, control});
  const DeviceSpan<SequencePlan> seqs = all_seqs.first(bounds.neural_seqs);
  if (seqs.size == 0) return {};

  const int width = std::min(bounds.width, level_rows_ / seqs.size);
  Level level{part_of(batch_, sequences, seqs.size, seqs.size), sources_, 1,
              std::min(bounds.depth, max_depth(seqs.size, width))};
  backend_.enqueue(StartExpansionOp{sequences, seqs, trees, expansions_, lead_, bounds.expand_chance,
                                    level.batch, sources_});
  if (!backend_.traits().runs_ahead() &&
      std::ranges::none_of(std::span(trees.data, seqs.size), &DraftTree::has_neural_drafts))
    return {};

  ExpandTreeOp op{.seqs = seqs,
                  .trees = trees,
                  .shapes = shapes_,
                  .expansions = expansions_,
                  .control = control,
                  .drafts = drafts_,
                  .lead = lead_,
                  .expansion_is_free = expansion_is_free(),
                  .expand_chance = bounds.expand_chance,
                  .batch = part_of(batch_, sequences, seqs.size, seqs.size * width),
                  .sources = sources_,
                  .next_rows = next_rows_};
  DraftWork work{.seqs = static_cast<double>(seqs.size)};
  for (int rows = seqs.size; rows > 0; ++level.depth) {
    level.batch.rows = batch_.rows.first(rows);
    draft_level({sequences, seqs, trees, control, bounds, caches}, level);
    op.mask_steps = mask_steps(level);
    op.depth = level.depth;
    op.width = level.depth < level.last_depth ? width : 0;
    work.levels += 1;
    work.rows += rows;
    backend_.enqueue(op);
    rows = backend_.traits().runs_ahead() ? seqs.size * op.width : next_rows_[0];
  }
  return work;
}

}  // namespace forerun
