#pragma once

#include "ops/interop/paging.h"
#include "state/batch.h"

namespace forerun::interop {

// Writes the positions and KV cells of committed rows, with cell -1 for the others. One item is a request.
struct CommitCellsOp {
  Paging paging;
  DeviceSpan<int> counts;
  Grid<int> positions;
  Grid<int> cells;

  int items() const { return counts.size; }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    for (int step = team.rank(); step < cells.cols; step += team.size()) {
      positions[i][step] = paging.position(i, step);
      cells[i][step] = step < counts[i] ? paging.cell(i, step) : -1;
    }
  }
};

// Another engine's paged KV cache: [layer][block][token][head][byte], with any strides but the last.
struct ForeignCache {
  char* data;
  int layers;
  int blocks;
  int heads;
  int head_bytes;
  std::int64_t strides[4];
};

struct alignas(16) WideUnit {
  std::uint64_t words[2];
};

// Like MoveKvOp, for a ForeignCache: moves accepted nodes' KV to their positions. The size of `Unit` must
// divide the cache's address and strides. One item is a request and a layer.
template <class Unit>
struct CompactCacheOp {
  ForeignCache cache;
  Paging paging;
  Grid<int> path;
  DeviceSpan<int> counts;

  int items() const { return counts.size * cache.layers; }
  HOST_DEVICE int scratch_words() const { return 2 * path.cols; }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index / cache.layers;
    const int count = clamp(counts[i], 0, path.cols);
    const DeviceSpan<int> from = item.scratch_part(0, path.cols);
    const DeviceSpan<int> to = item.scratch_part(1, path.cols);
    const int cells = cache.blocks * paging.block_size;
    for (int depth = team.rank(); depth < count; depth += team.size()) {
      from[depth] = paging.cell(i, path[i][depth]);
      to[depth] = paging.cell(i, depth);
    }
    team.sync();
    const int units = cache.head_bytes / static_cast<int>(sizeof(Unit));
    for (int k = team.rank(); k < cache.heads * units; k += team.size()) {
      char* const first =
          cache.data + item.index % cache.layers * cache.strides[0] + k / units * cache.strides[3];
      const auto unit = [&](int cell) -> Unit& {
        return reinterpret_cast<Unit*>(first + cell / paging.block_size * cache.strides[1] +
                                       cell % paging.block_size * cache.strides[2])[k % units];
      };
      for_each_move(path[i].data, count, [&](int /*node*/, int depth) {
        if (is_index(from[depth], cells) && is_index(to[depth], cells)) unit(to[depth]) = unit(from[depth]);
      });
    }
  }
};

// Builds a Batch from another engine's metadata, for AttentionOp. A request that does not fit its block table
// gets no rows. One item is a request.
struct PlanBatchOp {
  Stack stack;
  Paging paging;
  DeviceSpan<bool> is_prompt;  // a prompt, or any chain
  Grid<int> parents;
  Grid<int> offsets;
  Batch batch;

  int items() const { return stack.requests(); }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    const bool is_chain = parents.data == nullptr || (is_prompt.data != nullptr && is_prompt[i]);
    const bool fits = stack.rows(i) <= paging.room(i) && (is_chain || stack.rows(i) <= parents.cols);
    const SequenceRows run{.slot = i,
                           .cached = fits ? greater(paging.lengths[i], 0) : 0,
                           .rows = fits ? stack.rows(i) : 0,
                           .first_row = stack.start(i),
                           .is_prefill = is_chain};
    if (team.rank() == 0) batch.runs[i] = run;
    const int places = stack.places(i);
    for (int node = team.rank(); node < places; node += team.size()) {
      const int row = run.first_row + node;
      if (node >= run.rows) {
        batch.rows[row] = Row::padding();
        continue;
      }
      const int depth = is_chain ? node : clamp(offsets[i][node], 0, node);
      batch.rows[row] = {0, run.cached + depth, cell_of(batch.blocks[i], run.cached + node), i};
      list_near_cells(batch, run, node, [&](int child) { return clamp(parents[i][child], 0, child - 1); });
    }
  }
};

// Converts accepted paths to the Outcomes that MoveKvOp reads. One item is a request.
struct NoteOutcomesOp {
  DeviceSpan<SequenceRows> runs;
  Grid<int> path;
  DeviceSpan<int> counts;
  DeviceSpan<Outcome> outcomes;

  int items() const { return runs.size; }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    const int nodes = runs[i].is_prefill ? 0 : lesser(runs[i].rows, kMaxNodes);
    const int count = clamp(counts[i], 0, lesser(nodes, path.cols));
    for (int depth = team.rank(); depth < count; depth += team.size())
      outcomes[i].path[depth] = static_cast<std::int8_t>(clamp(path[i][depth], depth, nodes - 1));
    if (team.rank() == 0) outcomes[i].count = count;
  }
};

}  // namespace forerun::interop
