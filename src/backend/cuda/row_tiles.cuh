#pragma once

#include "backend/cuda/warp.cuh"
#include "ops/operands.h"

namespace forerun::cuda {

// The rows of one of a matmul's blocks, which are all of one group.
struct RowSpan {
  int group;
  int first;
  int end;  // of the group
};

// Cuts the row groups of a grouped matmul into tiles. A launch covers `rows` rows from `skipped` on, and
// numbers them from 0.
struct RowTiles {
  RowGroups groups;
  int group_count;
  int all_rows;
  int rows = all_rows;
  int skipped = 0;
  int even_rows = all_rows / group_count;  // of each group, if there are no starts

  // An upper bound on the tiles for any group sizes: each group may end with a partial tile.
  HOST_DEVICE int max_count(int tile_rows) const {
    const int busy = lesser(group_count, rows);
    return busy + (rows - busy) / tile_rows;
  }

  __device__ int start(int group) const {
    const int own = min(group, group_count);
    return min(max((groups.starts.data != nullptr ? groups.starts[own] : own * even_rows) - skipped, 0),
               rows);
  }

  // Returns the rows of tile `wanted`, or an empty span past the last tile. A whole warp calls it, and each
  // lane loads the starts of `Own` groups at once.
  template <int Own = 4>
  __device__ RowSpan find(int wanted, int tile_rows) const {
    if (group_count == 1) return {0, wanted * tile_rows, rows};
    for (int base = 0; base < group_count; base += Own * kWarp) {
      int edges[Own + 1];
#pragma unroll
      for (int i = 0; i <= Own; ++i) edges[i] = start(base + Own * lane() + i);
      int through = 0;
#pragma unroll
      for (int i = 0; i < Own; ++i) through += ceil_div(edges[i + 1] - edges[i], tile_rows);
      through = warp_sum_through(through);
      const int owner = __ffs(static_cast<int>(__ballot_sync(kWholeWarp, through > wanted))) - 1;
      if (owner < 0) {
        wanted -= __shfl_sync(kWholeWarp, through, kWarp - 1);
        continue;
      }
      RowSpan own{};
#pragma unroll
      for (int i = Own - 1; i >= 0; --i) {
        const bool reaches = through > wanted;
        through -= ceil_div(edges[i + 1] - edges[i], tile_rows);
        if (reaches) own = {base + Own * lane() + i, edges[i] + (wanted - through) * tile_rows, edges[i + 1]};
      }
      return {__shfl_sync(kWholeWarp, own.group, owner), __shfl_sync(kWholeWarp, own.first, owner),
              __shfl_sync(kWholeWarp, own.end, owner)};
    }
    return {};
  }
};

}  // namespace forerun::cuda
