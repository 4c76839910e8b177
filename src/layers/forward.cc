#include "layers/forward.h"

#include "layers/moe.h"

namespace forerun {

Workspace::Workspace(Arena& arena, const LayerStack& stack, const PassSizes& sizes) {
  const ScratchAllocator allocator{arena, stack, sizes};
  for (const auto& table : stack.ropes_) rotations.push_back(allocator.f32(2 * table.frequencies.size));
  for (const auto& maker : stack.scratch_) scratch_.push_back(maker.make(allocator));
  if (stack.stats().expiring_window() > 0)
    windowed = {.rows = arena.span<Row>(sizes.rows), .near_cells = arena.table<int>(sizes.rows, kNearKeys)};
  if (stack.stats().shards_kv())
    sharded = std::make_unique<ShardedKv>(arena, stack.backend(), stack.options(), stack.stats(), sizes.rows);
  const Ranks* ranks = stack.options().ranks;
  if (ranks == nullptr) return;
  all_reduce = {arena, sizes.rows, sizes.hidden, ranks->layout().ranks()};
  if (ranks->layout().cp > 1)
    context.emplace(arena, stack.backend(), ranks->context(), stack.stats(), rotations, sizes.hidden,
                    sizes.rows);
}

Batch Forward::in_window_blocks(Batch own) const {
  own.rows = workspace.windowed.rows.first(own.rows.size);
  own.near_cells = workspace.windowed.near_cells;
  own.blocks = caches.window_blocks;
  return own;
}

void Forward::begin_pass(Pass::Kind kind) const {
  if (ranks() != nullptr && !stack.moe_layers().empty())
    ranks()->begin_pass(kind, batch.rows.size, batch.is_split);
}

void Forward::fill_rope_tables(DeviceSpan<Row> rows) const {
  for (std::size_t i = 0; i < stack.ropes_.size(); ++i) {
    const auto& [rope, frequencies] = stack.ropes_[i];
    RopeTableOp op{rows, frequencies, rope.magnitude, workspace.rotations[i], rope.gain};
    if (rope.sections) {
      op.sections = *rope.sections;
      op.images = batch.images;
      op.runs = batch.runs;
    }
    enqueue(op);
    if (const ContextParallel* split = context()) {
      op.rows = split->all_rows(batch);
      op.rotations = split->rotations[i];
      enqueue(op);
    }
  }
}

void Forward::map_to_own_blocks() const {
  if (workspace.sharded) workspace.sharded->lay_out(batch, caches);
  if (workspace.windowed.rows.size > 0) enqueue(MapToWindowBlocksOp{batch, in_window_blocks(batch)});
}

void Forward::commit(DeviceSpan<Outcome> outcomes) const {
  for (const auto& cache : stack.caches_) cache->commit(*this, outcomes);
}

void serve_other_replicas(const LayerStack& stack, const Workspace& workspace) {
  const Caches none;
  for (const Moe* moe : stack.moe_layers()) moe->add_routed({stack, workspace, none}, {}, Matrix{}, {});
}

}  // namespace forerun
