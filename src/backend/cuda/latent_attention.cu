// A block takes one head of one row. Its warps take the keys of the list in turn, each with a running
// softmax, and these are folded in order. So the cells in which the keys lie change no bit.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"
#include "forerun/error.h"

namespace forerun::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kLanePairs = 9;
constexpr int kWidest = 2 * kLanePairs * kWarp;

struct Partial {
  float top;
  float total;
  float sums[kWidest];
};

__device__ void attend_in_turn(const LatentJob& job, int row, int item, Partial& partial) {
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  const auto col_of = [=](int pair) { return 2 * (pair * kWarp + lane); };
  float2 query[kLanePairs];
  float2 sums[kLanePairs] = {};
#pragma unroll
  for (int pair = 0; pair < kLanePairs; ++pair)
    query[pair] = col_of(pair) < job.queries.cols
                      ? *reinterpret_cast<const float2*>(job.queries.row<float>(item) + col_of(pair))
                      : float2{};
  float top = -INFINITY;
  float total = 0;
  for (int i = static_cast<int>(threadIdx.x) / kWarp, count = job.keys(row); i < count; i += kWarps) {
    const Bf16* cell = job.cells[job.cell(row, i)].data;
    std::uint32_t key[kLanePairs];
    float score = 0;
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      key[pair] =
          col_of(pair) < job.queries.cols ? *reinterpret_cast<const std::uint32_t*>(cell + col_of(pair)) : 0;
      score = fmaf(query[pair].y, second_of(key[pair]), fmaf(query[pair].x, first_of(key[pair]), score));
    }
    score = warp_sum(score) * job.scale;
    const float fade = __expf(top - fmaxf(top, score));
    top = fmaxf(top, score);
    const float weight = __expf(score - top);
    total = fmaf(total, fade, weight);
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair)
      sums[pair] = {fmaf(weight, first_of(key[pair]), sums[pair].x * fade),
                    fmaf(weight, second_of(key[pair]), sums[pair].y * fade)};
  }
  if (lane == 0) {
    partial.top = top;
    partial.total = total;
  }
#pragma unroll
  for (int pair = 0; pair < kLanePairs; ++pair) {
    partial.sums[col_of(pair)] = sums[pair].x;
    partial.sums[col_of(pair) + 1] = sums[pair].y;
  }
}

// A row's heads are neighbouring blocks, so they share their keys in the L2 cache.
__global__ void __launch_bounds__(kWarps* kWarp) latent_kernel(const __grid_constant__ LatentJob job) {
  __shared__ Partial partials[kWarps];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x) / job.heads();
  const int head = static_cast<int>(blockIdx.x) % job.heads();
  const int item = head * job.batch.rows.size + row;
  if (job.batch.rows[row].run < 0) return;
  attend_in_turn(job, row, item, partials[threadIdx.x / kWarp]);
  __syncthreads();

  const float sink = job.sinks != nullptr ? job.sinks[head] : -INFINITY;
  float top = sink;
  for (const Partial& partial : partials) top = fmaxf(top, partial.top);
  float total = __expf(sink - top);
  for (const Partial& partial : partials) total = fmaf(partial.total, __expf(partial.top - top), total);
  for (int col = static_cast<int>(threadIdx.x); col < job.out.cols; col += kWarps * kWarp) {
    float sum = 0;
    for (const Partial& partial : partials) sum = fmaf(partial.sums[col], __expf(partial.top - top), sum);
    store(job.out, item, col, sum / total);
  }
}

}  // namespace

void attend_latent(Stream& stream, const LatentJob& job) {
  if (job.queries.cols > kWidest)
    throw Error("the latent keys are wider than the CUDA back end's 576; use --device cpu");
  stream.launch<latent_kernel>({dim3(job.queries.rows), kWarps * kWarp}, job);
}

}  // namespace forerun::cuda
