// The weights are the tensor cores' tall operand and the rows their narrow one, so 8 rows waste nothing.
//
// A product's inputs are cut into segments, fixed by the weight's shape. Each is summed from zero, and they
// are added left to right. The few-row schedule spreads them over a cluster, so that even a small weight
// keeps every multiprocessor reading. The wide schedule takes them in turn with a second accumulator. The
// bits are the same.
#include <cuda.h>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {
namespace {

constexpr int kMaxSegments = 8;  // the largest portable cluster
constexpr int kMaxStages = 8;
constexpr int kConsumerWarps = 8;  // two warpgroups, each with half of a tile's outputs
constexpr int kThreads = (kConsumerWarps + 1) * kWarp;
constexpr int kTileBytes = kTileSize * sizeof(Bf16);
constexpr int kResultStride = kTileCols + 4;  // in floats; the 4 spread a fragment over all banks

enum class Schedule { kSpread, kInTurn };
enum class Epilogue { kStore, kAdd, kGate };

struct MatmulArgs {
  CUtensorMap in;
  TileView weights;
  const float* bias;
  Matrix out;
  Epilogue epilogue;
  int segments;
  int stages;
  int prefetch_tiles;

  __device__ int segment_start(int segment) const { return weights.depth_tiles * segment / segments; }
};

// A ring of stages, each a weight tile and the matching inputs of Rows rows.
template <int Rows>
struct Ring {
  static constexpr int kStageBytes = kTileBytes + Rows * kTileDepth * sizeof(Bf16);

  std::uint32_t base;
  std::uint32_t barriers;
  int stages;
  int stage = 0;
  int parity = 0;

  __device__ std::uint32_t weights() const { return base + stage * kStageBytes; }
  __device__ std::uint32_t inputs() const { return weights() + kTileBytes; }
  __device__ Barrier full() const { return {barriers + 16 * stage}; }
  __device__ Barrier empty() const { return {barriers + 16 * stage + 8}; }
  __device__ void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// One thread's work. Weights depend on no other kernel, so they are under way before those have ended.
template <int Rows>
__device__ void produce(const MatmulArgs& args, Ring<Rows> ring, int begin, int end) {
  const Bf16* strip = args.weights.strip(static_cast<int>(blockIdx.z));
  const std::uint64_t policy = cache_policy(gridDim.y == 1);
  const auto load_weights = [&](const Ring<Rows>& at, int tile) {
    at.full().arrive_expecting(Ring<Rows>::kStageBytes);
    copy_flat(at.weights(), strip + tile * kTileSize, kTileBytes, at.full(), policy);
  };
  const int early_end = min(begin + ring.stages, end);
  Ring<Rows> early = ring;
  for (int tile = begin; tile < early_end; ++tile, early.advance()) load_weights(early, tile);
  prefetch_map(&args.in);
  for (int tile = early_end; tile < min(early_end + args.prefetch_tiles, end); ++tile) {
    prefetch_flat(strip + tile * kTileSize, kTileBytes, policy);
  }
  wait_for_earlier_kernels();
  for (int tile = begin; tile < end; ++tile, ring.advance()) {
    if (tile >= early_end) {
      ring.empty().wait(ring.parity ^ 1);
      load_weights(ring, tile);
    }
    copy_box(ring.inputs(), &args.in, tile * kTileDepth, static_cast<int>(blockIdx.y) * Rows, ring.full());
  }
}

template <int Rows>
__device__ void sum_segment(Ring<Rows>& ring, int tiles, float (&sums)[Rows / 2]) {
  // Many rows keep one tile's products in flight while the next are issued. Few would rather free the stage.
  constexpr int kPending = Rows > 64 ? 1 : 0;
  const bool signals = threadIdx.x % kWarp == 0;
  Barrier previous{};
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    ring.full().wait(ring.parity);
    const std::uint64_t a = describe_operand(ring.weights() + threadIdx.x / 128 * (kTileBytes / 2));
    const std::uint64_t b = describe_operand(ring.inputs());
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileDepth / 16; ++step)
      wgmma(sums, a + 2 * step, b + 2 * step, tile > 0 || step > 0);
    wgmma_commit();
    wgmma_wait<kPending>();
    if (signals && tile >= kPending) (kPending == 0 ? ring.empty() : previous).arrive();
    previous = ring.empty();
  }
  wgmma_wait<0>();
  pin(sums);
  if (signals && kPending > 0) previous.arrive();
}

// Leaves the block's sums in `result` as [row][output], in place of the ring.
template <int Rows, Schedule Order>
__device__ void consume(const MatmulArgs& args, Ring<Rows> ring, int first_segment, int last_segment,
                        float* result) {
  float sums[Rows / 2] = {};
  const auto tiles_of = [&](int segment) {
    return args.segment_start(segment + 1) - args.segment_start(segment);
  };
  if constexpr (Order == Schedule::kSpread) {
    sum_segment(ring, tiles_of(first_segment), sums);
  } else {
    float part[Rows / 2] = {};
    for (int segment = first_segment; segment < last_segment; ++segment) {
      sum_segment(ring, tiles_of(segment), part);
#pragma unroll
      for (int i = 0; i < Rows / 2; ++i) sums[i] += part[i];
    }
  }
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumerWarps * kWarp) : "memory");
  const int lane = threadIdx.x % kWarp;
  float* mine = result + lane % 4 * 2 * kResultStride + threadIdx.x / kWarp * 16 + lane / 4;
#pragma unroll
  for (int i = 0; i < Rows / 2; ++i) {
    mine[(i / 4 * 8 + i % 2) * kResultStride + i % 4 / 2 * 8] = sums[i];
  }
}

__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

__device__ float gate(float gate, float value) { return __fdividef(gate, 1 + __expf(-gate)) * value; }

// Four outputs of one row, summed over the blocks of the cluster.
__device__ float4 gather(const MatmulArgs& args, const float* result, int row, int col) {
  const float* own = result + row * kResultStride + col;
  float4 total{};
  if (gridDim.x == 1) {
    total = total + *reinterpret_cast<const float4*>(own);
  } else {
    float4 parts[kMaxSegments];
#pragma unroll
    for (int rank = 0; rank < kMaxSegments; ++rank) {
      if (rank < gridDim.x) parts[rank] = load_from_block(shared_address(own), rank);
    }
#pragma unroll
    for (int rank = 0; rank < kMaxSegments; ++rank) {
      if (rank < gridDim.x) total = total + parts[rank];
    }
  }
  return args.bias == nullptr
             ? total
             : total + *reinterpret_cast<const float4*>(args.bias + blockIdx.z * kTileCols + col);
}

// The cluster's threads share the outputs. Past the last column the weights are zero, and so is what is
// written.
__device__ void write_out(const MatmulArgs& args, const float* result, int tile_rows) {
  const int cols = args.epilogue == Epilogue::kGate ? kTileCols / 2 : kTileCols;
  const int first_row = static_cast<int>(blockIdx.y) * tile_rows;
  const int items = min(tile_rows, args.out.rows - first_row) * (cols / 4);
  const int first_item =
      static_cast<int>((threadIdx.x / kWarp * gridDim.x + blockIdx.x) * kWarp + threadIdx.x % kWarp);
  for (int item = first_item; item < items; item += static_cast<int>(gridDim.x) * kThreads) {
    const int row = item / (cols / 4);
    const int col = item % (cols / 4) * 4;
    const int out_col = static_cast<int>(blockIdx.z) * cols + col;
    if (out_col >= args.out.cols) continue;
    if (args.epilogue == Epilogue::kGate) {
      const float4 g = gather(args, result, row, col);
      const float4 v = gather(args, result, row, cols + col);
      *reinterpret_cast<uint2*>(args.out.row<Bf16>(first_row + row) + out_col) =
          pack_four({gate(g.x, v.x), gate(g.y, v.y), gate(g.z, v.z), gate(g.w, v.w)});
    } else {
      auto* out = reinterpret_cast<float4*>(args.out.row<float>(first_row + row) + out_col);
      const float4 before = args.epilogue == Epilogue::kAdd ? *out : float4{};
      *out = before + gather(args, result, row, col);
    }
  }
}

// The grid is (segment if spread, row tile, strip).
template <int Rows, Schedule Order>
__global__ void __launch_bounds__(kThreads, Order == Schedule::kInTurn ? 1
                                            : Rows > 32                ? 2
                                                                       : 3)
    matmul_kernel(const __grid_constant__ MatmulArgs args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const std::uint32_t base = shared_address(memory);
  const Ring<Rows> ring{base, base + args.stages * Ring<Rows>::kStageBytes, args.stages};
  let_next_kernel_start();
  if (threadIdx.x < args.stages) {
    Ring<Rows> own = ring;
    own.stage = static_cast<int>(threadIdx.x);
    own.full().init(1);
    own.empty().init(kConsumerWarps);
    fence_async_proxy();
  }
  __syncthreads();

  const int first_segment = static_cast<int>(blockIdx.x);
  const int last_segment = Order == Schedule::kSpread ? first_segment + 1 : args.segments;
  auto* result = reinterpret_cast<float*>(memory);
  // The shuffle tells the compiler that a warp takes one branch, which wgmma needs to stay asynchronous.
  if (__shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0) < kConsumerWarps) {
    consume<Rows, Order>(args, ring, first_segment, last_segment, result);
  } else if (threadIdx.x % kWarp == 0) {
    produce(args, ring, args.segment_start(first_segment), args.segment_start(last_segment));
  }
  __syncwarp();
  wait_for_earlier_kernels();
  gridDim.x > 1 ? cluster_sync() : __syncthreads();
  write_out(args, result, Rows);
  __syncwarp();
  if (gridDim.x > 1) cluster_sync();  // the others may still be reading this block's sums
}

// Enough for about one block on each of an H100's multiprocessors. A constant, since it decides the bits.
int segments_of(const WeightTiles& weight) {
  int segments = 1;
  while (segments < kMaxSegments && weight.strips() * segments < 128 &&
         weight.view().depth_tiles >= 4 * segments)
    segments *= 2;
  return segments;
}

CUtensorMap describe_rows(Matrix in, int tile_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "to reach its driver");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t extent[] = {static_cast<cuuint64_t>(in.cols), static_cast<cuuint64_t>(in.rows)};
  const cuuint64_t stride[] = {in.stride * sizeof(Bf16)};
  const cuuint32_t box[] = {kTileDepth, static_cast<cuuint32_t>(tile_rows)};
  const cuuint32_t step[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, in.data, extent, stride, box,
                                 step, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  FORERUN_CHECK(status == CUDA_SUCCESS);
  return map;
}

template <int Rows, Schedule Order>
void launch(Stream& stream, Matrix in, const WeightTiles& weight, MatmulArgs args) {
  const int cluster = Order == Schedule::kSpread ? args.segments : 1;
  const int row_tiles = ceil_div(in.rows, Rows);
  // Two or three blocks fit a multiprocessor, so the next kernel's weights arrive while this one ends.
  const int room = Order == Schedule::kInTurn ? 6 : Rows > 64 ? 3 : Rows > 16 ? 4 : 4;
  constexpr int kResultStages = ceil_div<int>(Rows * kResultStride * sizeof(float), Ring<Rows>::kStageBytes);
  args.stages = greater(lesser(room, ceil_div(args.weights.depth_tiles, cluster)), kResultStages);
  args.prefetch_tiles = row_tiles == 1 ? 0 : 0;
  args.in = describe_rows(in, Rows);
  stream.launch<matmul_kernel<Rows, Order>>(
      {.grid = dim3(cluster, row_tiles, weight.strips()),
       .threads = kThreads,
       .shared_bytes = args.stages * Ring<Rows>::kStageBytes + 16 * kMaxStages,
       .cluster = cluster},
      args);
}

}  // namespace

void matmul(Stream& stream, Matrix in, const WeightTiles& weight, Matrix out, Write write) {
  const Epilogue ungated = write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore;
  const MatmulArgs args{.weights = weight.view(),
                        .bias = weight.bias(),
                        .out = out.first(in.rows),
                        .epilogue = weight.gated ? Epilogue::kGate : ungated,
                        .segments = segments_of(weight)};
  if (in.rows <= 8) return launch<8, Schedule::kSpread>(stream, in, weight, args);
  if (in.rows <= 16) return launch<16, Schedule::kSpread>(stream, in, weight, args);
  if (in.rows <= 32) return launch<32, Schedule::kSpread>(stream, in, weight, args);
  if (in.rows <= 64) return launch<64, Schedule::kSpread>(stream, in, weight, args);
  const bool fills_gpu = weight.strips() * ceil_div(in.rows, 128) >= 128;
  if (args.segments > 1 && fills_gpu) return launch<128, Schedule::kInTurn>(stream, in, weight, args);
  launch<128, Schedule::kSpread>(stream, in, weight, args);
}

}  // namespace forerun::cuda
