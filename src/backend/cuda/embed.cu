// EmbedOp, for each format of the table.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/widening.cuh"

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

// Stores the 64 inputs from `first` on of output `col`, which four of the warp's lanes have.
__device__ void store_group(const EmbedArgs& args, int col, int first, const GroupOperands& operands,
                            float gain) {
#pragma unroll
  for (int eight = 0; eight < kGroupInputs / 8; ++eight) {
    const std::uint32_t* both = operands[eight / 2] + eight % 2 * 2;
    const std::uint32_t pair = col % 2 == 0 ? both[0] : both[1];
    const int input = first + 8 * eight + lane() % 4 * 2;
    if (lane() / 4 == col % 16 / 2 && input < args.out.cols)
      *reinterpret_cast<float2*>(args.out.row<float>(static_cast<int>(blockIdx.x)) + input) = {
          first_of(pair) * gain, input + 1 < args.out.cols ? second_of(pair) * gain : 0};
  }
}

// In the next two kernels the grid is (row, tile), and a warp widens the slice that has the token's output.
__global__ void embed_twelve_bits_kernel(const __grid_constant__ EmbedArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const Token token = args.rows[static_cast<int>(blockIdx.x)].token;
  const TwelveBitSlice& slice = reinterpret_cast<const TwelveBitSlice*>(
      args.table.strip(token / kTileCols))[blockIdx.y * kTileWarps + token % kTileCols / 16];
  const uint4 lows[] = {slice.lows[0][lane()], slice.lows[1][lane()]};
  const HighBytes highs(slice.nibbles[lane()], slice.headers[lane() / 4]);
  GroupOperands operands;
#pragma unroll
  for (int step = 0; step < 4; ++step) highs.join(step, lows[step / 2], operands[step]);
  store_group(args, token, static_cast<int>(blockIdx.y) * kGroupInputs, operands, 1);
}

__global__ void embed_low_bits_kernel(const __grid_constant__ EmbedArgs args) {
  __shared__ uint4 slice[LowBitLayout::kMaxSliceBytes / sizeof(uint4)];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const LowBitLayout& layout = args.table.codes.low_bits;
  const Token token = args.rows[static_cast<int>(blockIdx.x)].token;
  const int pieces = layout.slice_bytes() / static_cast<int>(sizeof(uint4));
  const uint4* stored = reinterpret_cast<const uint4*>(args.table.strip(token / kTileCols)) +
                        (blockIdx.y * kTileWarps + token % kTileCols / 16) * pieces;
  for (int i = lane(); i < pieces; i += kWarp) slice[i] = stored[i];
  __syncwarp();
#pragma unroll
  for (int group = 0; group < kCodeGroups; ++group) {
    GroupOperands operands;
    LowBitGroup(layout, WarpSlice::at<Format::kLowBits>(shared_address(slice)), group, layout.grid)
        .widen(operands);
    store_group(args, token, (static_cast<int>(blockIdx.y) * kCodeGroups + group) * kGroupInputs, operands,
                kSumGain);
  }
}

// The grid is (row, part of it), with a thread for each input.
__global__ void embed_codes_kernel(const __grid_constant__ EmbedArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const int input = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
  if (input >= args.out.cols) return;
  const TileView& table = args.table;
  const int col = args.rows[row].token % kTileCols;
  const char* strip = table.strip(args.rows[row].token / kTileCols);
  const char* group = strip + table.codes_at(col, input / kGroupInputs);
  float& out = args.out.row<float>(row)[input];
  if (table.precision == Precision::kCodes) {
    out = table.codes.value(group, col, input % kGroupInputs);
    return;
  }
  const int bit = table.code_bit(col, input % kGroupInputs);
  const int code =
      static_cast<std::uint8_t>(group[bit / 8]) >> bit % 8 & ((1 << bits_in(table.precision)) - 1);
  const std::uint32_t grid =
      *reinterpret_cast<const std::uint32_t*>(strip + table.grid_at(col, input / kGroupInputs));
  const float step = first_of(grid) / step_gain(table.format == Format::kInt4, col);
  out = second_of(grid) / kLowGain + step * static_cast<float>(code);
}

}  // namespace

void run(Stream& stream, const EmbedOp& op) {
  const auto& table = static_cast<const WeightTiles&>(op.table);
  const EmbedArgs args{table.view(), op.rows, op.out};
  const Launch by_tile{dim3(op.rows.size, args.table.depth_tiles), kWarp};
  if (args.table.format == Format::kTwelveBits) {
    stream.launch<embed_twelve_bits_kernel>(by_tile, args);
  } else if (args.table.format == Format::kLowBits) {
    stream.launch<embed_low_bits_kernel>(by_tile, args);
  } else if (has_codes(args.table.format)) {
    stream.launch<embed_codes_kernel>({dim3(op.rows.size, ceil_div(op.out.cols, 256)), 256}, args);
  } else {
    stream.launch<embed_kernel>({dim3(op.rows.size), 256}, args);
  }
  if (table.lora().rank > 0) adapt_embeddings(stream, table.lora(), op.rows, op.out);
}

}  // namespace forerun::cuda
