// EmbedOp, for each format of the table.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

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

// A warp widens a slice, and the four lanes that have the token's output store it.
__global__ void embed_twelve_bits_kernel(const __grid_constant__ EmbedArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const int col = args.rows[row].token % kTileCols;
  const auto* slices =
      reinterpret_cast<const TwelveBitSlice*>(args.table.strip(args.rows[row].token / kTileCols));
  for (int tile = uniform_warp(); tile < args.table.depth_tiles;
       tile += static_cast<int>(blockDim.x / kWarp)) {
    const TwelveBitSlice& slice = slices[tile * kTileWarps + col / 16];
    const uint4 lows[] = {slice.lows[0][lane()], slice.lows[1][lane()]};
    const HighBytes highs(slice.nibbles[lane()], slice.headers[lane() / 4]);
#pragma unroll
    for (int word = 0; word < TwelveBitSlice::kWords; ++word) {
      std::uint32_t pairs[4];
      highs.join(word / 2, lows[word / 4], pairs);
      const std::uint32_t pair = col % 2 == 0 ? pairs[word % 2 * 2] : pairs[word % 2 * 2 + 1];
      const int input = tile * kGroupInputs + 8 * word + lane() % 4 * 2;
      if (lane() / 4 == col % 16 / 2 && input < args.out.cols)
        *reinterpret_cast<float2*>(args.out.row<float>(row) + input) = {
            first_of(pair), input + 1 < args.out.cols ? second_of(pair) : 0};
    }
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
  const dim3 grid(op.rows.size);
  has_codes(args.table.format)
      ? stream.launch<embed_codes_kernel>({dim3(grid.x, ceil_div(op.out.cols, 256)), 256}, args)
  : args.table.format == Format::kTwelveBits ? stream.launch<embed_twelve_bits_kernel>({grid, 1024}, args)
                                             : stream.launch<embed_kernel>({grid, 256}, args);
  if (table.lora().rank > 0) adapt_embeddings(stream, table.lora(), op.rows, op.out);
}

}  // namespace forerun::cuda
