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
constexpr int kConsumers = kConsumerWarps * kWarp;
constexpr int kThreads = kConsumers + kWarp;
constexpr int kTileBytes = kTileSize * sizeof(Bf16);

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
  RowGroups groups;
  int group_count;

  __device__ int segment_start(int segment) const { return weights.depth_tiles * segment / segments; }
};

// The rows of a block, which are all of one group.
struct RowTile {
  int group;
  int first;
  int end;  // of the group
};

// The groups are cut into tiles one after the other, and the grid has enough for any counts. Those were
// written by an earlier part. Every warp finds the same, and an empty tile past the last.
template <int Rows>
__device__ RowTile find_tile(const MatmulArgs& args) {
  int wanted = static_cast<int>(blockIdx.y);
  if (args.group_count == 1) return {0, wanted * Rows, args.out.rows};
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  for (int base = 0; base < args.group_count; base += kWarp) {
    const int first = args.groups.start(min(base + lane, args.group_count), args.group_count, args.out.rows);
    const int end =
        args.groups.start(min(base + lane + 1, args.group_count), args.group_count, args.out.rows);
    const int own = ceil_div(end - first, Rows);
    int through = own;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int before = __shfl_up_sync(kWholeWarp, through, distance);
      if (lane >= distance) through += before;
    }
    const int owner = __ffs(static_cast<int>(__ballot_sync(kWholeWarp, through > wanted))) - 1;
    if (owner >= 0) {
      return {base + owner, __shfl_sync(kWholeWarp, first + (wanted - through + own) * Rows, owner),
              __shfl_sync(kWholeWarp, end, owner)};
    }
    wanted -= __shfl_sync(kWholeWarp, through, kWarp - 1);
  }
  return {};
}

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
__device__ void produce(const MatmulArgs& args, RowTile rows, Ring<Rows> ring, int begin, int end) {
  const Bf16* strip = args.weights.strip(static_cast<int>(rows.group * gridDim.z + blockIdx.z));
  const std::uint64_t policy = cache_policy(gridDim.y == 1 || (args.group_count > 1 && Rows < 128));
  const auto load_weights = [&](const Ring<Rows>& at, int tile) {
    at.full().arrive_expecting(Ring<Rows>::kStageBytes);
    copy_flat(at.weights(), strip + tile * kTileSize, kTileBytes, at.full(), policy);
  };
  const int early_end = min(begin + ring.stages, end);
  Ring<Rows> early = ring;
  for (int tile = begin; tile < early_end; ++tile, early.advance()) load_weights(early, tile);
  prefetch_map(&args.in);
  wait_for_earlier_kernels();
  for (int tile = begin; tile < end; ++tile, ring.advance()) {
    if (tile >= early_end) {
      ring.empty().wait(ring.parity ^ 1);
      load_weights(ring, tile);
    }
    copy_box(ring.inputs(), &args.in, tile * kTileDepth, rows.first, ring.full());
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

template <int Rows>
__device__ void sum_in_turn(const MatmulArgs& args, Ring<Rows> ring, float (&total)[Rows / 2]) {
  float sums[Rows / 2] = {};
  for (int segment = 0; segment < args.segments; ++segment) {
    sum_segment(ring, args.segment_start(segment + 1) - args.segment_start(segment), sums);
#pragma unroll
    for (int i = 0; i < Rows / 2; ++i) total[i] += sums[i];
  }
}

// A quad is what one consumer thread has of a group of 8 rows: two neighbouring outputs of two neighbouring
// rows, the first output in x and y.
template <int Size>
__device__ float4 quad_of(const float (&sums)[Size], int group) {
  return {sums[4 * group], sums[4 * group + 1], sums[4 * group + 2], sums[4 * group + 3]};
}

// The padding keeps its zeros, even for a row that is not finite.
__device__ void write_pair(const MatmulArgs& args, int row, int col, float2 pair) {
  if (args.epilogue == Epilogue::kGate) {
    const float value = __fdividef(pair.x, 1 + __expf(-pair.x)) * pair.y;
    if (col / 2 < args.out.cols)
      args.out.row<Bf16>(row)[col / 2] = {static_cast<std::uint16_t>(pack_pair(value, 0))};
  } else if (col < args.out.cols) {
    if (col + 1 == args.out.cols) pair.y = 0;
    auto* out = reinterpret_cast<float2*>(args.out.row<float>(row) + col);
    // An output has this one addend, so there is no order to vary. The atomic only saves a trip to memory.
    if (args.epilogue == Epilogue::kAdd) {
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(out), "f"(pair.x), "f"(pair.y));
    } else {
      *out = pair;
    }
  }
}

__device__ void write_quad(const MatmulArgs& args, RowTile rows, int consumer, int group, float4 quad) {
  const int row = rows.first + group * 8 + consumer % 4 * 2;
  const int col = static_cast<int>(blockIdx.z) * kTileCols + consumer / 4 * 2;
  const float2 bias =
      args.bias == nullptr ? float2{} : __ldg(reinterpret_cast<const float2*>(args.bias + col));
  if (row < rows.end) write_pair(args, row, col, {quad.x + bias.x, quad.z + bias.y});
  if (row + 1 < rows.end) write_pair(args, row + 1, col, {quad.y + bias.x, quad.w + bias.y});
}

// Each block of the cluster finishes the quads of an equal share of the consumer threads. The blocks send it
// their sums, to where its ring was, as [sender][group][consumer of the share].
template <int Rows>
__device__ void finish_in_cluster(const MatmulArgs& args, RowTile rows, const float (&sums)[Rows / 2],
                                  float4* inbox, Barrier arrived) {
  constexpr int kGroups = Rows / 8;
  const int thread = static_cast<int>(threadIdx.x);
  const int share_bits = __ffs(kConsumers) - __ffs(args.segments);
  const int share = 1 << share_bits;
  const int quads = kGroups * share;
  const int rank = static_cast<int>(blockIdx.x);
  cluster_sync();
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const float4* to = inbox + rank * quads + group * share + (thread & (share - 1));
    send_to_block(thread >> share_bits, shared_address(to), quad_of(sums, group), arrived);
  }
  arrived.wait(0);
  for (int quad = thread; quad < quads; quad += kConsumers) {
    float4 total{};
#pragma unroll
    for (int sender = 0; sender < kMaxSegments; ++sender) {
      if (sender >= args.segments) break;
      const float4 part = inbox[sender * quads + quad];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    write_quad(args, rows, rank * share + (quad & (share - 1)), quad >> share_bits, total);
  }
}

// The grid is (segment if spread, row tile, strip).
template <int Rows, Schedule Order>
__global__ void __launch_bounds__(kThreads, Order == Schedule::kInTurn ? 1 : 2)
    matmul_kernel(const __grid_constant__ MatmulArgs args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const std::uint32_t base = shared_address(memory);
  Ring<Rows> ring{base, base + args.stages * Ring<Rows>::kStageBytes, args.stages};
  const Barrier sums_arrived{ring.barriers + 16 * kMaxStages};
  const bool in_cluster = Order == Schedule::kSpread && args.segments > 1;
  let_next_kernel_start();
  const RowTile rows = find_tile<Rows>(args);
  if (rows.first == rows.end) return wait_for_earlier_kernels();
  if (threadIdx.x == 0) {
    for (Ring<Rows> each = ring; each.parity == 0; each.advance()) {
      each.full().init(1);
      each.empty().init(kConsumerWarps);
    }
    sums_arrived.init(1);
    if (in_cluster) sums_arrived.arrive_expecting(Rows * kTileCols * sizeof(float));
    publish_barriers();
  }
  __syncthreads();

  const int begin = args.segment_start(static_cast<int>(blockIdx.x));
  const int end =
      args.segment_start(Order == Schedule::kSpread ? static_cast<int>(blockIdx.x) + 1 : args.segments);
  // The shuffle tells the compiler that a warp takes one branch, which wgmma needs to stay asynchronous.
  if (__shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0) == kConsumerWarps) {
    if (threadIdx.x == kConsumers) produce(args, rows, ring, begin, end);
    __syncwarp();
    if (in_cluster) cluster_sync();
    return;
  }

  wait_for_earlier_kernels();
  float sums[Rows / 2] = {};
  if constexpr (Order == Schedule::kSpread) {
    sum_segment(ring, end - begin, sums);
    if (in_cluster)
      return finish_in_cluster<Rows>(args, rows, sums, reinterpret_cast<float4*>(memory), sums_arrived);
  } else {
    sum_in_turn(args, ring, sums);
  }
#pragma unroll
  for (int group = 0; group < Rows / 8; ++group)
    write_quad(args, rows, static_cast<int>(threadIdx.x), group, quad_of(sums, group));
}

// Enough for about two blocks on each of an H100's multiprocessors, with at least two tiles each. The GPU at
// hand has no say, since the segments decide the bits.
int segments_of(const WeightTiles& weight) {
  const int strips = weight.strips() * lesser(weight.groups, 8);  // about so many experts serve a row
  int segments = 1;
  while (segments < kMaxSegments && strips * segments < 256 && weight.view().depth_tiles >= 4 * segments)
    segments *= 2;
  return segments;
}

// Three blocks of few rows fit a multiprocessor, so the next kernel's weights arrive while this one ends. A
// short segment is fetched whole before its inputs exist.
int stages_for(int rows, Schedule order, int tiles) {
  if (order == Schedule::kInTurn) return 6;
  if (rows <= 32 && tiles <= 5) return tiles;
  return lesser(rows <= 16 ? 4 : 3, tiles);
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
  const int busy = lesser(weight.groups, in.rows);  // each may end with a tile that is not full
  const int row_tiles = args.groups.starts.data == nullptr
                            ? weight.groups * ceil_div(in.rows / weight.groups, Rows)
                            : busy + (in.rows - busy) / Rows;
  constexpr int kInboxStages = ceil_div<int>(Rows * kTileCols * sizeof(float), Ring<Rows>::kStageBytes);
  args.stages = greater(stages_for(Rows, Order, ceil_div(args.weights.depth_tiles, cluster)), kInboxStages);
  args.in = describe_rows(in, Rows);
  stream.launch<matmul_kernel<Rows, Order>>(
      {.grid = dim3(cluster, row_tiles, weight.strips()),
       .threads = kThreads,
       .shared_bytes = args.stages * Ring<Rows>::kStageBytes + 16 * kMaxStages + 8,
       .cluster = cluster},
      args);
}

}  // namespace

void matmul(Stream& stream, Matrix in, const WeightTiles& weight, RowGroups groups, Matrix out, Write write) {
  const Epilogue ungated = write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore;
  const MatmulArgs args{.weights = weight.view(),
                        .bias = weight.bias(),
                        .out = out.first(in.rows),
                        .epilogue = weight.gated ? Epilogue::kGate : ungated,
                        .segments = segments_of(weight),
                        .groups = groups,
                        .group_count = weight.groups};
  // Uneven groups get tiles of twice their mean.
  const int rows = (groups.starts.data != nullptr ? 2 : 1) * in.rows / weight.groups;
  if (rows <= 8) return launch<8, Schedule::kSpread>(stream, in, weight, args);
  if (rows <= 16) return launch<16, Schedule::kSpread>(stream, in, weight, args);
  if (rows <= 32) return launch<32, Schedule::kSpread>(stream, in, weight, args);
  if (rows <= 64) return launch<64, Schedule::kSpread>(stream, in, weight, args);
  const bool fills_gpu = weight.strips() * ceil_div(in.rows, 128) >= stream.multiprocessors() * 3 / 4;
  if (args.segments > 1 && fills_gpu) return launch<128, Schedule::kInTurn>(stream, in, weight, args);
  launch<128, Schedule::kSpread>(stream, in, weight, args);
}

}  // namespace forerun::cuda
