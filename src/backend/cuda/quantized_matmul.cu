// Quantised weights times a few rows. Codes go through the tensor cores as exact bf16 integers, and a group's
// step and low are applied to the sums.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {
namespace {

constexpr int kWarps = 8;  // each sums every eighth group, and their sums are added in order
constexpr int kRows = 8;
constexpr int kGroupsAtOnce = 4;

// A code in the low bits of this bf16 pair reads as 128 + code.
constexpr std::uint32_t kBase = 0x43004300U;

struct QuantizedArgs {
  Matrix in;
  CodeView weights;
  const float* bias;
  Matrix out;
  bool gated;
  Write write;
  int strips;
  int strips_ahead;  // so many are on their way to the L2 cache
};

__device__ void prefetch_strip(const QuantizedArgs& args, int strip) {
  if (strip >= args.strips) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(args.weights.tile(strip, 0)),
               "r"(args.weights.groups * args.weights.tile_words() * 4));
}

// One instruction. The compiler makes two of it, and those bound the kernel.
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

// A lane's part of a tile, and of its rows' inputs.
template <int Planes>
struct Group {
  uint4 codes[Planes];
  uint2 grids;
  uint4 inputs[2];

  __device__ void load(const std::uint32_t* tile, const uint4* own_inputs) {
    const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
    for (int plane = 0; plane < Planes; ++plane)
      codes[plane] = __ldg(reinterpret_cast<const uint4*>(tile) + plane * kWarp + lane);
    grids = __ldg(reinterpret_cast<const uint2*>(tile + Planes * CodeView::kPlaneWords) + lane / 4);
    inputs[0] = own_inputs[0];
    inputs[1] = own_inputs[1];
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

// Rows past the last repeat it.
template <int Planes>
__device__ void sum_groups(const QuantizedArgs& args, int strip, int first_row, float (&totals)[4]) {
  constexpr int kTileStep = kWarps * (Planes * CodeView::kPlaneWords + CodeView::kCols);
  constexpr int kInputStep = kWarps * kGroupInputs / 8;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const Bf16* row = args.in.row<Bf16>(min(first_row + lane / 4, args.in.rows - 1));
  const uint4* inputs = reinterpret_cast<const uint4*>(row + warp * kGroupInputs) + lane % 4 * 2;
  const std::uint32_t* tile = args.weights.tile(strip, warp);
  int left = ceil_div(args.weights.groups - warp, kWarps);
  for (; left >= kGroupsAtOnce;
       left -= kGroupsAtOnce, tile += kGroupsAtOnce * kTileStep, inputs += kGroupsAtOnce * kInputStep) {
    Group<Planes> groups[kGroupsAtOnce];
#pragma unroll
    for (int i = 0; i < kGroupsAtOnce; ++i) groups[i].load(tile + i * kTileStep, inputs + i * kInputStep);
#pragma unroll
    for (const Group<Planes>& group : groups) group.add_to(totals);
  }
#pragma unroll 1
  for (; left > 0; --left, tile += kTileStep, inputs += kInputStep) {
    Group<Planes> group;
    group.load(tile, inputs);
    group.add_to(totals);
  }
}

__device__ void write_outputs(const QuantizedArgs& args, int row, int col, float2 pair) {
  if (row >= args.in.rows) return;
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
__global__ void __launch_bounds__(kWarps* kWarp, Planes == 1 ? 3 : 2)
    quantized_kernel(const __grid_constant__ QuantizedArgs args) {
  __shared__ float4 parts[kWarps][kWarp];
  let_next_kernel_start();
  const int row_tiles = (args.in.rows + kRows - 1) / kRows;
  const int strip = static_cast<int>(blockIdx.x) / row_tiles;
  const int first_row = static_cast<int>(blockIdx.x) % row_tiles * kRows;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  // A block is too short-lived to keep memory busy with its own loads.
  if (threadIdx.x == 0 && first_row == 0) {
    if (strip < args.strips_ahead) prefetch_strip(args, strip);
    prefetch_strip(args, strip + args.strips_ahead);
  }
  wait_for_earlier_kernels();
  float sums[4] = {};
  sum_groups<Planes>(args, strip, first_row, sums);
  parts[threadIdx.x / kWarp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  float4 total{};
  for (const auto& part : parts)
    total = {total.x + part[lane].x, total.y + part[lane].y, total.z + part[lane].z, total.w + part[lane].w};
  const int col = strip * CodeView::kCols + lane / 4 * 2;
  write_outputs(args, first_row + lane % 4 * 2, col, {total.x, total.z});
  write_outputs(args, first_row + lane % 4 * 2 + 1, col, {total.y, total.w});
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

void matmul(Stream& stream, Matrix in, const CodeTiles& weight, Matrix out, Write write) {
  constexpr int kAheadBytes = 8 << 20;
  const int ahead = ceil_div(kAheadBytes, weight.view().groups * weight.view().tile_words() * 4);
  const QuantizedArgs args{in,           weight.view(), weight.bias(),   out,
                           weight.gated, write,         weight.strips(), ahead};
  const Launch shape{dim3(weight.strips() * ceil_div(in.rows, kRows)), kWarps * kWarp};
  args.weights.planes == 1 ? stream.launch<quantized_kernel<1>>(shape, args)
                           : stream.launch<quantized_kernel<2>>(shape, args);
}

void embed(Stream& stream, const CodeTiles& table, DeviceSpan<Row> rows, Matrix out) {
  stream.launch<quantized_embed_kernel>({dim3(rows.size), 256}, TableArgs{table.view(), rows, out});
}

}  // namespace forerun::cuda
