// Kernels with a block for each row: embedding and RMSNorm.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"
#include "base/option_error.h"

namespace forerun::cuda {
namespace {

struct EmbedArgs {
  TileView table;
  DeviceSpan<Row> rows;
  Matrix out;
};

__global__ void embed_kernel(EmbedArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const Token token = args.rows[row].token;
  const char* strip = args.table.strip(token / kTileCols);
  for (int col = static_cast<int>(threadIdx.x) * 8; col < args.out.cols;
       col += static_cast<int>(blockDim.x) * 8) {
    const uint4 pairs =
        *reinterpret_cast<const uint4*>(strip + args.table.offset(token % kTileCols, 2 * col));
    auto* out = reinterpret_cast<float4*>(args.out.row<float>(row) + col);
    out[0] = {first_of(pairs.x), second_of(pairs.x), first_of(pairs.y), second_of(pairs.y)};
    out[1] = {first_of(pairs.z), second_of(pairs.z), first_of(pairs.w), second_of(pairs.w)};
  }
}

__global__ void embed_codes_kernel(const __grid_constant__ EmbedArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const TileView& table = args.table;
  const int col = args.rows[row].token % kTileCols;
  const auto* strip = reinterpret_cast<const std::uint8_t*>(table.strip(args.rows[row].token / kTileCols));
  for (int input = static_cast<int>(threadIdx.x); input < args.out.cols;
       input += static_cast<int>(blockDim.x)) {
    if (table.precision == Precision::kCodes) {
      const char* group =
          table.strip(args.rows[row].token / kTileCols) + table.codes_at(col, input / kGroupInputs);
      args.out.row<float>(row)[input] = table.codes.value(group, col, input % kGroupInputs);
      continue;
    }
    const int bit = table.code_bit(col, input % kGroupInputs);
    const int code = strip[table.codes_at(col, input / kGroupInputs) + bit / 8] >> bit % 8 &
                     ((1 << bits_in(table.precision)) - 1);
    const std::uint32_t grid =
        *reinterpret_cast<const std::uint32_t*>(strip + table.grid_at(col, input / kGroupInputs));
    args.out.row<float>(row)[input] = second_of(grid) + first_of(grid) * static_cast<float>(code);
  }
}

// Each thread holds Quads float4s, so the row is read once and all loads are in flight together.
template <int Quads>
__global__ void __launch_bounds__(1024) norm_kernel(RmsNormOp args) {
  __shared__ float warp_squares[kWarp];
  let_next_kernel_start();
  const int source = args.rows.source(row_from_end());
  const int target = args.rows.target(row_from_end());
  const bool copies = args.norm.scale == nullptr;
  const auto col_of = [](int quad) { return static_cast<int>(quad * blockDim.x + threadIdx.x) * 4; };
  const auto load = [&](const float* from, int quad) {
    return col_of(quad) < args.in.cols ? *reinterpret_cast<const float4*>(from + col_of(quad)) : float4{};
  };
  float4 scale[Quads];
  float4 x[Quads];
#pragma unroll
  for (int quad = 0; quad < Quads; ++quad)
    scale[quad] = copies ? float4{1, 1, 1, 1} : load(args.norm.scale, quad);
  wait_for_earlier_kernels();
  if (target < 0) return;
#pragma unroll
  for (int quad = 0; quad < Quads; ++quad) x[quad] = load(args.in.row<float>(source), quad);

  float squares = 0;
#pragma unroll
  for (const float4 v : x) squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  squares = warp_sum(squares);
  if (lane() == 0) warp_squares[threadIdx.x / kWarp] = squares;
  __syncthreads();
  squares = warp_sum(lane() < blockDim.x / kWarp ? warp_squares[lane()] : 0);
  const float factor = copies ? 1 : rsqrtf(squares / static_cast<float>(args.in.cols) + args.norm.epsilon);
#pragma unroll
  for (int quad = 0; quad < Quads; ++quad) {
    if (col_of(quad) >= args.in.cols) break;
    const float4 v = x[quad];
    const float4 s = scale[quad];
    const auto scaled = [&](int i, float element, float by) {
      if (col_of(quad) + i >= args.in.cols) return 0.0F;
      return args.norm.shift == nullptr ? element * factor * by
                                        : element * factor * by + args.norm.shift[col_of(quad) + i];
    };
    const float4 value{scaled(0, v.x, s.x), scaled(1, v.y, s.y), scaled(2, v.z, s.z), scaled(3, v.w, s.w)};
    if (args.out.type == DType::kF32) {
      *reinterpret_cast<float4*>(args.out.row<float>(target) + col_of(quad)) = value;
    } else {
      *reinterpret_cast<uint2*>(args.out.row<Bf16>(target) + col_of(quad)) = pack_four(value);
    }
  }
}

template <int Quads>
void launch_norm(Stream& stream, const RmsNormOp& args) {
  stream.launch<norm_kernel<Quads>>(
      {dim3(args.rows.steps(args.out)), round_up(ceil_div(args.in.cols, 4 * Quads), kWarp)}, args);
}

}  // namespace

void run(Stream& stream, const EmbedOp& op) {
  const auto& table = static_cast<const WeightTiles&>(op.table);
  const EmbedArgs args{table.view(), op.rows, op.out};
  is_widened(format_of(table.precision)) ? stream.launch<embed_codes_kernel>({dim3(op.rows.size), 1024}, args)
                                         : stream.launch<embed_kernel>({dim3(op.rows.size), 256}, args);
  if (table.lora().rank > 0) adapt_embeddings(stream, table.lora(), op.rows, op.out);
}

void run(Stream& stream, const RmsNormOp& op) {
  if (op.in.cols > 8 * 4 * 1024)
    throw OptionError("a norm is wider than the CUDA back end's 32,768; use --device cpu");
  op.in.cols <= 16384 ? launch_norm<4>(stream, op) : launch_norm<8>(stream, op);
}

// The norm kernel copies when it has no scale.
void run(Stream& stream, const CopyRowsOp& op) { run(stream, RmsNormOp{op.in, {}, op.out, op.rows}); }

}  // namespace forerun::cuda
