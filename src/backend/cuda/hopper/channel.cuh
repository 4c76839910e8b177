#pragma once

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {

// The barriers of a ring of `Slots` buffers in shared memory, which some warps fill for others. `n` counts
// the uses.
template <int Slots>
struct Channel {
  std::uint64_t words[Slots][2];

  __device__ Barrier full(unsigned n) const { return {shared_address(words[n % Slots])}; }
  __device__ Barrier empty(unsigned n) const { return {full(n).address + 8}; }

  __device__ void init(int reading_warps, int writing_warps = 1) const {
    for (int slot = 0; slot < Slots; ++slot) {
      full(slot).init(writing_warps * (kWarp + 1));
      empty(slot).init(reading_warps);
    }
  }
  __device__ void await_empty(unsigned n) const { empty(n).wait(static_cast<int>(n / Slots % 2 ^ 1)); }
  __device__ void await_full(unsigned n) const { full(n).wait(static_cast<int>(n / Slots % 2)); }

  // A whole warp calls these. publish() covers its stores, its copy_async() calls so far, and `coming` bytes
  // of TMA copies.
  __device__ void publish(unsigned n, int coming = 0) const {
    full(n).arrive_after_copies();
    __syncwarp();
    if (lane() == 0) full(n).arrive_expecting(coming);
    __syncwarp();
  }
  __device__ void release(unsigned n, int for_warps = 1) const {
    __syncwarp();
    if (lane() < for_warps) empty(n).arrive();
  }
};

}  // namespace forerun::cuda
