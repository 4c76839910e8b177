// MoE's combine: adds the experts' weighted results to their rows.
#include "backend/cuda/kernels.cuh"

namespace forerun::cuda {
namespace {

constexpr int kCombineThreads = 256;

// In both combine kernels, reading the choices before the wait is safe: the experts' first matmul lets no
// later kernel start until they are written. ScaleRoutingWeightsOp changes them after that matmul, but it
// runs as Part::kBookkeeping, so the kernel after it does not start early.

// The combine for many rows: a block for each row, and four columns for each thread.
__global__ void __launch_bounds__(kCombineThreads)
    moe_combine_rows_kernel(const __grid_constant__ MoeCombineOp op) {
  constexpr int kAtOnce = 8;  // loads in flight
  __shared__ ExpertChoice choices[kMaxTopK];
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  const int row = static_cast<int>(blockIdx.x);
  if (thread < kMaxTopK)
    choices[thread] = thread < op.choices.width ? op.choices[row][thread] : ExpertChoice{-1};
  __syncthreads();
  wait_for_earlier_kernels();
  for (int quad = thread; quad < op.out.cols / 4; quad += kCombineThreads) {
    float4* target = reinterpret_cast<float4*>(op.out.row<float>(row)) + quad;
    float4 sum = op.adds ? *target : float4{};
    for (int first = 0; first < op.choices.width; first += kAtOnce) {
      float4 results[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const ExpertChoice choice = choices[first + i]; choice.expert >= 0)
          results[i] = __ldcs(reinterpret_cast<const float4*>(op.results.row<float>(choice.place)) + quad);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = choices[first + i].weight;
        if (choices[first + i].expert < 0) continue;
        sum = {sum.x + weight * results[i].x, sum.y + weight * results[i].y, sum.z + weight * results[i].z,
               sum.w + weight * results[i].w};
      }
    }
    *target = sum;
  }
}

// The combine for few rows: a block for each Piece.
__global__ void __launch_bounds__(Piece::kCols) moe_combine_kernel(const __grid_constant__ MoeCombineOp op) {
  __shared__ ExpertChoice choices[kMaxTopK];
  let_next_kernel_start();
  const Piece piece(op.out, static_cast<int>(blockIdx.x));
  if (threadIdx.x < op.choices.width)
    choices[threadIdx.x] = op.choices[piece.row][static_cast<int>(threadIdx.x)];
  __syncthreads();
  const int col = piece.first + static_cast<int>(threadIdx.x);
  const float* sources[kMaxTopK];
#pragma unroll
  for (int i = 0; i < kMaxTopK; ++i) {
    const bool counts = i < op.choices.width && choices[i].expert >= 0;
    sources[i] = counts ? op.results.row<float>(choices[i].place) + col : nullptr;
  }
  float* target = op.out.row<float>(piece.row) + col;
  wait_for_earlier_kernels();
  if (col >= piece.end) return;
  float sum = op.adds ? *target : 0;
  float results[kMaxTopK];
#pragma unroll
  for (int i = 0; i < kMaxTopK; ++i) results[i] = sources[i] != nullptr ? *sources[i] : 0;
#pragma unroll
  for (int i = 0; i < kMaxTopK; ++i) {
    if (sources[i] != nullptr) sum += choices[i].weight * results[i];
  }
  *target = sum;
}

}  // namespace

void run(Stream& stream, const MoeCombineOp& op) {
  if (op.choices.width > kMaxTopK) return launch_portable(stream, op);
  if (op.out.rows >= stream.multiprocessors() && op.out.cols % 4 == 0)
    return stream.launch<moe_combine_rows_kernel>({dim3(op.out.rows), kCombineThreads}, op);
  stream.launch<moe_combine_kernel>({dim3(Piece::count(op.out)), Piece::kCols}, op);
}

}  // namespace forerun::cuda
