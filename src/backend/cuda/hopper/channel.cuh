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
      full(slot).init(writing_warps);
      empty(slot).init(reading_warps);
    }
  }
  __device__ void await_empty(unsigned n) const { empty(n).wait(static_cast<int>(n / Slots % 2 ^ 1)); }
  __device__ void await_full(unsigned n) const { full(n).wait(static_cast<int>(n / Slots % 2)); }

  // A whole warp calls these. publish() covers its stores and its copy_async() calls.
  __device__ void publish(unsigned n) const {
    full(n).await_copies_too();
    __syncwarp();
    if (threadIdx.x % kWarp == 0) full(n).arrive();
  }
  __device__ void release(unsigned n, unsigned for_warps = 1) const {
    __syncwarp();
    if (threadIdx.x % kWarp < for_warps) empty(n).arrive();
  }
};

}  // namespace forerun::cuda
