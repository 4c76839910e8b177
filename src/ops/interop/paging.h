#pragma once

#include "ops/interop/items.h"
#include "state/sequences.h"

namespace forerun::interop {

// The lengths and block tables of a batch's requests in a paged KV cache.
struct Paging {
  DeviceSpan<int> lengths;  // cached before the round
  Grid<int> blocks;
  int block_size;

  HOST_DEVICE int room(int request) const {
    return lengths[request] < 0 ? 0 : blocks.cols * block_size - lengths[request];
  }

  // The cell `step` tokens after the cached ones, or -1 if the block table has none.
  HOST_DEVICE int cell(int request, int step) const {
    if (!is_index(step, room(request))) return -1;
    const int index = lengths[request] + step;
    return is_index(blocks[request][index / block_size], INT32_MAX / block_size)
               ? cell_of(blocks[request], index, block_size)
               : -1;
  }

  HOST_DEVICE int position(int request, int step) const {
    return is_index(step, room(request)) ? lengths[request] + step : 0;
  }
};

// The rows of a batch's requests, end to end, as in cu_seqlens. Rows after the last request's are padding.
struct Stack {
  DeviceSpan<int> starts;
  int all;

  HOST_DEVICE int requests() const { return starts.size - 1; }
  HOST_DEVICE int start(int i) const { return i == 0 ? 0 : clamp(starts[i], 0, all); }
  HOST_DEVICE int rows(int i) const { return greater(start(i + 1) - start(i), 0); }
  // Like rows(), but the last request also counts the padding.
  HOST_DEVICE int places(int i) const { return i + 1 == requests() ? all - start(i) : rows(i); }
};

}  // namespace forerun::interop
