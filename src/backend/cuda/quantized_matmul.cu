// Quantised weights times a few rows. Codes go through the tensor cores as exact bf16 integers, and a group's
// step and low are applied to the sums.
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/row_tiles.cuh"

namespace forerun::cuda {
namespace {

constexpr int kWarps = 8;  // each sums every eighth group, and their sums are added in order
constexpr int kRows = 8;
constexpr int kGroupsAtOnce = 2;  // for each warp
constexpr int kStageGroups = kWarps * kGroupsAtOnce;
constexpr int kStages = 4;

// A code in the low bits of this bf16 pair reads as 128 + code.
constexpr std::uint32_t kBase = 0x43004300U;

struct QuantizedArgs {
  Matrix in;
  CodeView weights;
  const float* bias;
  Matrix out;
  bool gated;
  Write write;
  RowTiles tiles;
  int strips;
};

// Masks two codes and makes them bf16, in one instruction. From C++ it would take two, which bound the
// kernel.
__device__ std::uint32_t as_numbers(std::uint32_t codes) {
  std::uint32_t pair;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(codes), "r"(kBase));
  return pair;
}

__device__ void multiply_step(const std::uint32_t (&a)[4], const uint4 (&inputs)[2], int step,
                              float (&sums)[4]) {
  const uint4 x = inputs[step / 2];
  mma(sums, a, step % 2 == 0 ? x.x : x.z, step % 2 == 0 ? x.y : x.w);
}

// Four steps over the lane's 16 inputs.
__device__ void multiply_plane(uint4 codes, const uint4 (&inputs)[2], float (&sums)[4]) {
  const std::uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    std::uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = as_numbers(words[step] >> 4 * i);
    multiply_step(a, inputs, step, sums);
  }
}

// A strip's tiles pass through a ring in shared memory. Loads would have too little of the L1 cache to land
// in.
struct Strip {
  const char* tiles;
  int groups;
  int tile_bytes;
  unsigned char* memory;
  std::uint32_t barriers;

  __device__ int chunks() const { return ceil_div(groups, kStageGroups); }
  __device__ unsigned char* stage(int chunk) const {
    return memory + chunk % kStages * kStageGroups * tile_bytes;
  }
  __device__ Barrier arrived(int chunk) const { return {barriers + chunk % kStages * 8}; }

  __device__ void fetch(int chunk, std::uint64_t policy) const {
    const int bytes = min(groups - chunk * kStageGroups, kStageGroups) * tile_bytes;
    arrived(chunk).arrive_expecting(bytes);
    copy_flat(shared_address(stage(chunk)), tiles + chunk * kStageGroups * tile_bytes, bytes, arrived(chunk),
              policy);
  }
};

// A lane's part of a tile, and of its row's inputs.
template <int Planes>
struct Group {
  static constexpr int kTileBytes = 4 * (Planes * CodeView::kPlaneWords + CodeView::kCols);
  uint4 codes[Planes];
  uint2 grids;
  uint4 inputs[2];

  __device__ void load(const unsigned char* tile) {
    const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
    for (int plane = 0; plane < Planes; ++plane)
      codes[plane] = reinterpret_cast<const uint4*>(tile)[plane * kWarp + lane];
    grids = reinterpret_cast<const uint2*>(tile + 4 * Planes * CodeView::kPlaneWords)[lane / 4];
  }

  // Sum i is for output i / 2 of the lane's pair, and row i % 2 of its pair.
  __device__ void add_to(float (&totals)[4]) const {
    float bases[4] = {};  // 128 times the sum of the inputs
    float sums[Planes][4] = {};
#pragma unroll
    for (int step = 0; step < 4; ++step) multiply_step({kBase, kBase, kBase, kBase}, inputs, step, bases);
#pragma unroll
    for (int plane = 0; plane < Planes; ++plane) multiply_plane(codes[plane], inputs, sums[plane]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const std::uint32_t grid = j < 2 ? grids.x : grids.y;
      float steps = sums[0][j] - bases[j];
      if (Planes > 1) steps = fmaf(16, sums[Planes - 1][j] - bases[j], steps);
      totals[j] = fmaf(first_of(grid), steps, fmaf(second_of(grid) / 128, bases[j], totals[j]));
    }
  }
};

template <int Planes>
__device__ void sum_groups(const QuantizedArgs& args, const Strip& strip, RowSpan rows, std::uint64_t policy,
                           float (&totals)[4]) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const int row = rows.first + lane / 4;
  const uint4* inputs = reinterpret_cast<const uint4*>(args.in.row<Bf16>(row)) + lane % 4 * 2;
  // A group's inputs are asked for a whole chunk before their use.
  uint4 ahead[kGroupsAtOnce][2] = {};
  const auto load_inputs = [&](int i, int group) {
    if (row >= rows.end || group >= strip.groups) return;
    ahead[i][0] = inputs[group * (kGroupInputs / 8)];
    ahead[i][1] = inputs[group * (kGroupInputs / 8) + 1];
  };
#pragma unroll
  for (int i = 0; i < kGroupsAtOnce; ++i) load_inputs(i, warp + i * kWarps);
  for (int chunk = 0; chunk < strip.chunks(); ++chunk) {
    strip.arrived(chunk).wait(chunk / kStages % 2);
#pragma unroll
    for (int i = 0; i < kGroupsAtOnce; ++i) {
      const int index = chunk * kStageGroups + warp + i * kWarps;
      if (index >= strip.groups) break;
      Group<Planes> group{.inputs = {ahead[i][0], ahead[i][1]}};
      load_inputs(i, index + kStageGroups);
      group.load(strip.stage(chunk) + (warp + i * kWarps) * Group<Planes>::kTileBytes);
      group.add_to(totals);
    }
    if (chunk + kStages >= strip.chunks()) continue;
    __syncthreads();
    if (threadIdx.x == 0) strip.fetch(chunk + kStages, policy);
  }
}

__device__ void write_outputs(const QuantizedArgs& args, int row, int col, float2 pair) {
  if (args.bias != nullptr) pair = {pair.x + args.bias[col], pair.y + args.bias[col + 1]};
  if (args.gated) {
    if (col / 2 < args.out.cols)
      args.out.row<Bf16>(row)[col / 2] = to_bf16(__fdividef(pair.x, 1 + __expf(-pair.x)) * pair.y);
    return;
  }
  float* out = args.out.row<float>(row) + col;
  for (int i = 0; i < 2 && col + i < args.out.cols; ++i)
    out[i] = (args.write == Write::kAdd ? out[i] : 0) + (i == 0 ? pair.x : pair.y);
}

// A block for each strip and tile of rows. Those of one strip are neighbours, and so meet in the L2 cache.
template <int Planes>
__global__ void __launch_bounds__(kWarps* kWarp, Planes == 1 ? 4 : 3)
    quantized_kernel(const __grid_constant__ QuantizedArgs args) {
  extern __shared__ __align__(128) unsigned char memory[];
  __shared__ float4 parts[kWarps][kWarp];
  __shared__ std::uint64_t barriers[kStages];
  if (args.tiles.groups.are_fresh) wait_for_earlier_kernels();
  let_next_kernel_start();
  const int row_tiles = args.tiles.most(kRows);
  const int index = static_cast<int>(blockIdx.x) / row_tiles;
  const RowSpan rows = args.tiles.find<kRows>(static_cast<int>(blockIdx.x) % row_tiles);
  if (rows.first == rows.end) return wait_for_earlier_kernels();
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const Strip strip{reinterpret_cast<const char*>(args.weights.tile(rows.group * args.strips + index, 0)),
                    args.weights.groups, Group<Planes>::kTileBytes, memory, shared_address(barriers)};
  const std::uint64_t policy = cache_policy(row_tiles <= args.tiles.group_count);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) strip.arrived(stage).init(1);
    publish_barriers();
    for (int chunk = 0; chunk < min(strip.chunks(), kStages); ++chunk) strip.fetch(chunk, policy);
  }
  __syncthreads();
  wait_for_earlier_kernels();
  float sums[4] = {};
  sum_groups<Planes>(args, strip, rows, policy, sums);
  parts[threadIdx.x / kWarp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  float4 total{};
  for (const auto& part : parts)
    total = {total.x + part[lane].x, total.y + part[lane].y, total.z + part[lane].z, total.w + part[lane].w};
  const int col = index * CodeView::kCols + lane / 4 * 2;
  const int row = rows.first + lane % 4 * 2;
  if (row < rows.end) write_outputs(args, row, col, {total.x, total.z});
  if (row + 1 < rows.end) write_outputs(args, row + 1, col, {total.y, total.w});
}

struct TableArgs {
  CodeView table;
  DeviceSpan<Row> rows;
  Matrix out;
};

__global__ void quantized_embed_kernel(TableArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const Token token = args.rows[row].token;
  const int col = token % CodeView::kCols;
  for (int input = static_cast<int>(threadIdx.x); input < args.out.cols;
       input += static_cast<int>(blockDim.x)) {
    const std::uint32_t* tile = args.table.tile(token / CodeView::kCols, input / kGroupInputs);
    std::uint32_t code = 0;
    for (int plane = 0; plane < args.table.planes; ++plane)
      code |= (tile[plane * CodeView::kPlaneWords + CodeView::word_of(col, input % kGroupInputs)] >>
                   CodeView::shift_of(col, input) &
               15U)
              << 4 * plane;
    const std::uint32_t grid = tile[args.table.grid_of(col)];
    args.out.row<float>(row)[input] = second_of(grid) + first_of(grid) * static_cast<float>(code);
  }
}

}  // namespace

void matmul(Stream& stream, Matrix in, const CodeTiles& weight, RowGroups groups, Matrix out, Write write) {
  const QuantizedArgs args{in,
                           weight.view(),
                           weight.bias(),
                           out,
                           weight.gated,
                           write,
                           {groups, weight.groups, in.rows},
                           weight.strips()};
  const Launch shape{
      .grid = dim3(weight.strips() * args.tiles.most(kRows)),
      .threads = kWarps * kWarp,
      .shared_bytes = lesser(args.weights.groups, kStages * kStageGroups) * args.weights.tile_words() * 4};
  args.weights.planes == 1 ? stream.launch<quantized_kernel<1>>(shape, args)
                           : stream.launch<quantized_kernel<2>>(shape, args);
}

void embed(Stream& stream, const CodeTiles& table, DeviceSpan<Row> rows, Matrix out) {
  stream.launch<quantized_embed_kernel>({dim3(rows.size), 256}, TableArgs{table.view(), rows, out});
}

}  // namespace forerun::cuda
