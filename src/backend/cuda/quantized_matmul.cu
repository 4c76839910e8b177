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
};

// Four steps over the lane's 16 inputs.
__device__ void multiply_plane(uint4 codes, const uint4 (&inputs)[2], float (&sums)[4]) {
  const std::uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    std::uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = (words[step] >> 4 * i & 0x000f000fU) | kBase;
    const uint4 x = inputs[step / 2];
    mma(sums, a, step % 2 == 0 ? x.x : x.z, step % 2 == 0 ? x.y : x.w);
  }
}

// Sum i is for output i / 2 of the lane's pair, and row i % 2 of its pair.
template <int Planes>
__device__ void sum_groups(const QuantizedArgs& args, int strip, int first_row, float (&totals)[4]) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int row = first_row + lane / 4;
  for (int first = static_cast<int>(threadIdx.x / kWarp); first < args.weights.groups;
       first += kWarps * kGroupsAtOnce) {
    uint4 codes[kGroupsAtOnce][Planes] = {};
    uint2 grids[kGroupsAtOnce] = {};
    uint4 inputs[kGroupsAtOnce][2] = {};
#pragma unroll
    for (int i = 0; i < kGroupsAtOnce; ++i) {
      const int group = first + i * kWarps;
      if (group >= args.weights.groups) break;
      const std::uint32_t* tile = args.weights.tile(strip, group);
#pragma unroll
      for (int plane = 0; plane < Planes; ++plane)
        codes[i][plane] = __ldg(reinterpret_cast<const uint4*>(tile) + plane * kWarp + lane);
      grids[i] = __ldg(reinterpret_cast<const uint2*>(tile + args.weights.grid_of(0)) + lane / 4);
      if (row >= args.in.rows) continue;
      const auto* own =
          reinterpret_cast<const uint4*>(args.in.row<Bf16>(row) + group * kGroupInputs) + lane % 4 * 2;
      inputs[i][0] = own[0];
      inputs[i][1] = own[1];
    }
#pragma unroll
    for (int i = 0; i < kGroupsAtOnce; ++i) {
      float bases[4] = {};  // 128 times the sum of the inputs
      float sums[Planes][4] = {};
      multiply_plane(uint4{}, inputs[i], bases);
#pragma unroll
      for (int plane = 0; plane < Planes; ++plane) multiply_plane(codes[i][plane], inputs[i], sums[plane]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const std::uint32_t grid = j < 2 ? grids[i].x : grids[i].y;
        const float steps = sums[0][j] - bases[j] + (Planes > 1 ? 16 * (sums[Planes - 1][j] - bases[j]) : 0);
        totals[j] += first_of(grid) * steps + second_of(grid) * (bases[j] / 128);
      }
    }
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
__global__ void __launch_bounds__(kWarps* kWarp)
    quantized_kernel(const __grid_constant__ QuantizedArgs args) {
  __shared__ float4 parts[kWarps][kWarp];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row_tiles = (args.in.rows + kRows - 1) / kRows;
  const int strip = static_cast<int>(blockIdx.x) / row_tiles;
  const int first_row = static_cast<int>(blockIdx.x) % row_tiles * kRows;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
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
  const QuantizedArgs args{in, weight.view(), weight.bias(), out, weight.gated, write};
  const Launch shape{dim3(weight.strips() * ceil_div(in.rows, kRows)), kWarps * kWarp};
  args.weights.planes == 1 ? stream.launch<quantized_kernel<1>>(shape, args)
                           : stream.launch<quantized_kernel<2>>(shape, args);
}

void embed(Stream& stream, const CodeTiles& table, DeviceSpan<Row> rows, Matrix out) {
  stream.launch<quantized_embed_kernel>({dim3(rows.size), 256}, TableArgs{table.view(), rows, out});
}

}  // namespace forerun::cuda
