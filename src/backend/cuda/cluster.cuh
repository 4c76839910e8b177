#pragma once

#include "backend/cuda/stream.cuh"

namespace forerun::cuda {

// The thread block cluster of the running kernel. Before Hopper, every block is a cluster of its own.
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

  // A barrier that makes all earlier writes visible to the cluster.
  __device__ static void sync() {
    if constexpr (kIsHopper) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    } else {
      __syncthreads();
    }
  }

  // Distributed shared memory: the copy of `own` in block `rank`.
  template <class T>
  __device__ static T& in_block(int rank, T& own) {
    T* other = &own;
    if constexpr (kIsHopper) asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(rank));
    return *other;
  }
};

}  // namespace forerun::cuda
