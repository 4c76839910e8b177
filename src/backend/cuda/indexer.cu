// IndexerTopKOp: scores the keys on tensor cores, and keeps each row's top-k.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"

namespace forerun::cuda {
namespace {

constexpr int kIndexWarps = 8;
using IndexTeam = BlockTeam<1024>;

// The kernels take heads of up to `Width` elements. This is a query's pitch in shared memory, in pieces of 8.
template <int Width>
constexpr int kIndexPitch = Width / 8 + 4;

template <int Width>
__device__ void load_queries(const IndexerTopKOp& op, int row, uint4* queries, float* weights) {
  const int heads = round_up(op.shape.index_heads, 8);
  const int width = op.shape.index_head_dim;
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < heads * Width / 2; i += kIndexWarps * kWarp) {
    const int head = i / (Width / 2);
    const int col = i % (Width / 2) * 2;
    const float* query = op.queries.row<float>(row) + head * width;
    const auto at = [&](int j) { return head < op.shape.index_heads && j < width ? __ldcg(query + j) : 0; };
    reinterpret_cast<std::uint32_t*>(queries + head * kIndexPitch<Width>)[col / 2] =
        pack_pair(at(col), at(col + 1));
  }
  if (threadIdx.x < heads) weights[threadIdx.x] = op.weights.row<float>(row)[threadIdx.x];  // zero-padded
}

// The grid is (row, share of its keys). A warp takes 16 keys at a time, as the mma's A operand.
template <int Width>
__global__ void __launch_bounds__(kIndexWarps* kWarp)
    indexer_score_kernel(const __grid_constant__ IndexerTopKOp op) {
  // A key's chunks of 32 elements. A lane has 8 elements of each, which serve two mma steps.
  constexpr int kChunks = Width / 32;
  extern __shared__ uint4 queries[];
  __shared__ float weights[kMaxIndexHeads];
  let_next_kernel_start();
  const int row = static_cast<int>(blockIdx.x);
  const int count = op.keys_to_rank(row);
  wait_for_earlier_kernels();
  if (blockIdx.y * kIndexWarps * 16 >= count) return;
  load_queries<Width>(op, row, queries, weights);
  __syncthreads();
  for (int first = static_cast<int>(blockIdx.y * kIndexWarps + threadIdx.x / kWarp) * 16; first < count;
       first += static_cast<int>(gridDim.y) * kIndexWarps * 16) {
    uint4 keys[2][kChunks];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* key =
          reinterpret_cast<const uint4*>(op.key(row, min(first + 8 * half + lane() / 4, count - 1)));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        keys[half][chunk] = 32 * chunk < op.shape.index_head_dim ? key[4 * chunk + lane() % 4] : uint4{};
    }
    float scores[2] = {};
#pragma unroll 4
    for (int head = 0; head < op.shape.index_heads; head += 8) {
      float products[4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint4 query = queries[(head + lane() / 4) * kIndexPitch<Width> + 4 * chunk + lane() % 4];
        const uint4 low = keys[0][chunk];
        const uint4 high = keys[1][chunk];
        mma(products, {low.x, high.x, low.y, high.y}, query.x, query.y);
        mma(products, {low.z, high.z, low.w, high.w}, query.z, query.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[i / 2] = fmaf(weights[head + lane() % 4 * 2 + i % 2], fmaxf(products[i], 0), scores[i / 2]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float score = warp_sum<4>(scores[half]);
      if (const int key = first + 8 * half + lane() / 4; lane() % 4 == 0 && key < count)
        op.scores[row][key] = score;
    }
  }
}

__global__ void __launch_bounds__(1024) indexer_top_k_kernel(const __grid_constant__ IndexerTopKOp op) {
  __shared__ IndexTeam::Shared shared;
  __shared__ Histogram histogram;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  IndexTeam team{shared};
  keep_best_keys(team, op, static_cast<int>(blockIdx.x), histogram);
}

}  // namespace

void run(Stream& stream, const IndexerTopKOp& op) {
  const int rows = op.batch.rows.size;
  const int shares =
      lesser(ceil_div(3 * stream.multiprocessors(), rows), ceil_div(op.scores.width, kIndexWarps * 16));
  const auto score = [&]<int Width> {
    stream.launch<indexer_score_kernel<Width>>(
        {.grid = dim3(rows, shares),
         .threads = kIndexWarps * kWarp,
         .shared_bytes = round_up(op.shape.index_heads, 8) * kIndexPitch<Width> * 16},
        op);
  };
  op.shape.index_head_dim <= 128 ? score.operator()<128>() : score.operator()<kMaxIndexHeadDim>();
  stream.launch<indexer_top_k_kernel>({dim3(rows), IndexTeam::kSize}, op);
}

}  // namespace forerun::cuda
