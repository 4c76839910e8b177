// The experts' first matmul routes a few rows itself, which saves a kernel. Every block runs the router on
// all rows, which gives a list of (row, expert) choices. The blocks with blockIdx.y == i take the expert of
// choice i, or exit if an earlier choice has that expert. They multiply all rows, unsorted, and store the
// results of the rows that chose their expert. One extra block, the clerk, writes the choices and the
// experts' starts for the kernels that follow.
#pragma once

#include "backend/cuda/hopper/ring.cuh"
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp_router.cuh"

namespace forerun::cuda::tiled {

// A block's expert, its first place in the sorted rows, and a bit for each row that chose it.
struct RoutedRows {
  int expert;
  int first_place;
  unsigned takers;  // 0 for a block without work
};

// The routing's shared memory.
template <class S>
struct alignas(16) OwnRoute {
  std::int16_t experts[kMaxRoutedRows * kMaxTopK];  // by row and choice

  // The whole block calls it, in place of the wait for the earlier kernels.
  __device__ RoutedRows run(const OwnRouting& op) {
    const int count = op.choices();
    const auto own = static_cast<int>(blockIdx.y);
    const bool is_clerk = own == count;
    if (is_clerk && blockIdx.x + blockIdx.z > 0) return {};
    op.router.routing.experts <= 4 * kWarp ? choose<4>(op.router, is_clerk) : choose<8>(op.router, is_clerk);
    __syncthreads();
    if (is_clerk) write_places(op);
    let_next_kernel_start();
    const int expert = is_clerk ? -1 : experts[own];
    int before = 0;
    unsigned takers = 0;
    bool is_taken = expert < 0;
#pragma unroll 1
    for (int i = lane(); i < count; i += kWarp) {
      before += experts[i] >= 0 && experts[i] < expert ? 1 : 0;
      if (experts[i] == expert) takers |= 1U << i / op.router.choices.width, is_taken |= i < own;
    }
    if (__any_sync(kWholeWarp, is_taken)) return {};
    return {expert, static_cast<int>(__reduce_add_sync(kWholeWarp, before)),
            __reduce_or_sync(kWholeWarp, takers)};
  }

 private:
  template <int Own>
  __device__ void choose(const RouterTopKOp& op, bool is_clerk) {
    WarpRouter<Own> router(op);
    const Row mine = op.rows[min(lane(), op.rows.size - 1)];
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int row = uniform_warp(); row < op.rows.size; row += S::kWarps + 1) {
      const int expert = router.choose(row, {.run = __shfl_sync(kWholeWarp, mine.run, row)});
      if (lane() < op.choices.width)
        experts[row * op.choices.width + lane()] = static_cast<std::int16_t>(expert);
      if (!is_clerk) continue;
      const float weight = router.weight(row, expert);
      if (lane() < op.choices.width) op.choices[row][lane()] = {expert, weight};
    }
  }

  // Counts the choices of lower experts, and those of `expert` before `index`: a place in the sorted rows.
  __device__ int count_before(int expert, int index, int count) const {
    int before = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      before += experts[i] >= 0 && experts[i] < expert + (i < index ? 1 : 0) ? 1 : 0;
    return before;
  }

  // The next matmul and the combine read the starts and the choices before they wait for this kernel. So the
  // clerk lets the next kernel start only after the fence below.
  __device__ void write_places(const OwnRouting& op) const {
    const int count = op.choices();
    const auto thread = static_cast<int>(threadIdx.x);
    for (int expert = thread; expert <= op.router.routing.all_experts(); expert += (S::kWarps + 1) * kWarp)
      op.starts[expert] = count_before(expert, 0, count);
    if (thread < count && experts[thread] >= 0) {
      const int place = op.router.choices.data[thread].place = count_before(experts[thread], thread, count);
      if (place == count_before(experts[thread], 0, count)) atomicAdd(op.touched, 1);
    }
    __threadfence();
    __syncthreads();
  }
};

}  // namespace forerun::cuda::tiled
