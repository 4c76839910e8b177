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
      full(slot).init(writing_warps * 2 * kWarp);  // in publish(), each lane arrives twice
      empty(slot).init(reading_warps * kWarp);
    }
  }
  __device__ void await_empty(unsigned n) const { empty(n).wait(static_cast<int>(n / Slots % 2 ^ 1)); }
  __device__ void await_full(unsigned n) const { full(n).wait(static_cast<int>(n / Slots % 2)); }

  // A whole warp calls these. publish() covers its stores and its copy_async() calls so far. Each lane
  // arrives for itself, which is how compute-sanitizer learns the order of its accesses.
  __device__ void publish(unsigned n) const {
    full(n).arrive_after_copies();
    full(n).arrive();
  }
  __device__ void release(unsigned n, int for_warps = 1) const { empty(n).arrive(for_warps); }

  // For a buffer that TMA fills with `bytes`. Lane 0 arrives for the warp.
  __device__ void publish_before_tma(unsigned n, int bytes) const {
    if (lane() == 0) full(n).arrive(2 * kWarp - 1), full(n).arrive_expecting(bytes);
    __syncwarp();
  }
  // For a buffer that only wgmma has read. Lane 0 arrives for the warp.
  __device__ void release_after_wgmma(unsigned n) const {
    if (lane() == 0) empty(n).arrive(kWarp);
  }
};

}  // namespace forerun::cuda
