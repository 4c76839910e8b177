#pragma once

#include <cstdint>

#include "backend/cuda/stream.cuh"

namespace forerun::cuda {

// Before Hopper, every block is a cluster of its own.
struct Cluster {
  __device__ static int blocks() {
    int count = 1;
    if constexpr (kIsHopper) asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(count));
    return count;
  }

  __device__ static int rank() {
    int own = 0;
    if constexpr (kIsHopper) asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(own));
    return own;
  }

  // Publishes all writes.
  __device__ static void sync() {
    if constexpr (kIsHopper) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    } else {
      __syncthreads();
    }
  }

  // What lies at the same place of another block's shared memory.
  template <class T>
  __device__ static T& in_block(int rank, T& own) {
    T* other = &own;
    if constexpr (kIsHopper) asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(rank));
    return *other;
  }
};

}  // namespace forerun::cuda
