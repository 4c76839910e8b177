#include "runtime/round_memory.h"

#include <algorithm>

namespace forerun {

RoundSizes sizes_of(const Limits& limits) {
  const int tree_rows = bucket(limits.max_tree_rows());
  return {.slots = limits.max_batch,
          .seqs = bucket(limits.max_batch),
          .rows = tree_rows + limits.max_prefill_rows(),
          .logit_rows = tree_rows + limits.prefill_logit_rows(),
          .max_length = limits.max_length,
          .blocks = limits.blocks * limits.kv_shards};
}

RoundMemory::RoundMemory(Arena& arena, const Model& model, const Limits& limits,
                         const std::vector<Token>& eos_tokens) {
  const auto [slots, max_seqs, max_rows, logit_rows, max_length, blocks] = sizes_of(limits);
  // The device counts in blocks of kBlockTokens.
  const int shards = limits.kv_shards;
  const int table_width = limits.blocks_per_sequence() * shards;
  sequences = {.slots = arena.span<Sequence>(slots),
               .tokens = arena.table<Token>(slots, limits.max_length),
               .blocks = arena.table<int>(slots, table_width),
               .biases = arena.table<TokenBias>(slots, kMaxBiases + limits.suppressed_tokens),
               .eos_tokens = arena.copy_of(eos_tokens),
               .stop_tokens = arena.table<Token>(slots, kMaxStopTokens),
               .predictions = arena.table<Token>(slots, limits.max_length),
               .ngrams = arena.table<std::uint32_t>(
                   slots, limits.drafts.max_nodes > 1 ? ngram_buckets(limits.max_length) : 0)};
  grants = arena.span<BlockGrant>(limits.blocks);
  seqs = arena.span<SequencePlan>(max_seqs);
  control = arena.span<DraftControl>(1);
  totals = arena.span<BatchTotals>(1);

  caches = model.stack().allocate_caches(
      arena, {blocks,
              slots,
              table_width,
              limits.window_blocks(model.info().expiring_window()) * shards,
              limits.snapshots,
              {shards, model.stack().options().rank % shards, limits.blocks * kBlockTokens}});
  samples = arena.span<SampledToken>(logit_rows);
  sample_scratch = arena.raw(model.backend().sample_scratch_bytes(model.info().vocabulary));
  masks = arena.table<std::uint32_t>(logit_rows, ceil_div(model.info().vocabulary, 32));
  outcomes = arena.span<Outcome>(max_seqs);
  scores = arena.span<Score>(logit_rows);
  if (model.tower() != nullptr) {
    sequences.images = images.emplace(arena, *model.tower(), limits).grids();
    sequences.placeholder = model.tower()->config().input.placeholder;
  }
  for (int i = 0; i < limits.stages; ++i) {
    // A round's logits are sampled before the next round reaches the last stage, so the lanes share them.
    const int own_logits = i == 0 ? logit_rows : 0;
    Lane& lane = lanes.emplace_back(
        Lane{model.make_activations(arena, max_rows, own_logits, max_length, logit_rows - own_logits)});
    lane.activations.share_logits(lanes[0].activations);
    lane.trees = arena.span<DraftTree>(max_seqs);
    lane.batch = {.runs = arena.span<SequenceRows>(max_seqs),
                  .rows = arena.span<Row>(max_rows),
                  .near_cells = arena.table<int>(max_rows, kNearKeys),
                  .logit_rows = arena.span<int>(logit_rows),
                  .blocks = sequences.blocks,
                  .ancestry = {arena.span<int>(model.info().recurrent_layers > 0 ? max_rows : 0)},
                  .images = sequences.images};
    if (const Taps& taps = limits.taps; !model.is_last_stage() && !taps.layers.empty())
      lane.aux = {taps.layers, arena.matrix(DType::kF32, max_rows, taps.cols), taps.keeps_streams};
  }
}

std::vector<CacheRegion> regions_of(const RoundMemory& memory, const Drafter* drafter) {
  std::vector<CacheRegion> regions = memory.caches.regions;
  if (drafter != nullptr) std::ranges::copy(drafter->regions(), std::back_inserter(regions));
  for (CacheRegion& region : regions)
    region.bytes *= region.kind != kSnapshotEntry ? memory.caches.shard.count : 1;
  std::ranges::copy(memory.caches.sharded_regions, std::back_inserter(regions));
  return regions;
}

}  // namespace forerun
