#pragma once

#include "state/batch.h"

namespace forerun {

// This rank's part of a KV cache that decode context parallelism shards by position. Of `count` ranks, it has
// the keys whose position modulo `count` is `rank`, and attends to them as if they were a sequence of their
// own.
//
// Batches and block tables keep the cells of an unsharded cache. The scheduler's blocks have `count` times
// the usual tokens, so cell c lies in this rank's cell c / count. A tree's node whose index in the cache
// differs from its position may belong to another rank than its cell does. So it is kept in a *spare* cell,
// after all blocks, until the commit.
struct KvShard {
  int count = 1;
  int rank = 0;
  int first_spare = 0;

  static constexpr int spare_blocks(int slots) { return 1 + slots * kMaxNodes / kBlockTokens; }

  HOST_DEVICE bool owns(int position) const { return position % count == rank; }
  HOST_DEVICE int keys_before(int position) const { return (position + count - 1 - rank) / count; }

  HOST_DEVICE int zero_cell() const { return first_spare; }        // never written
  HOST_DEVICE int unread_cell() const { return first_spare + 1; }  // takes the keys of other ranks
  HOST_DEVICE int node_cell(int slot, int node) const {
    return first_spare + kBlockTokens + slot * kMaxNodes + node;
  }

  // Calls move(from_cell, to_cell) for each accepted node whose KV this rank must move to its position.
  HOST_DEVICE void for_each_cell_move(const Batch& batch, const SequenceRows& run, const Outcome& outcome,
                                      auto move) const {
    for_each_move(outcome.path, outcome.count, [&](int node, int depth) {
      if (!owns(run.cached + depth)) return;
      const DeviceSpan<int> blocks = batch.blocks[run.slot];
      move(count > 1 ? node_cell(run.slot, node) : cell_of(blocks, run.cached + node),
           cell_of(blocks, run.cached + depth) / count);
    });
  }
};

}  // namespace forerun
