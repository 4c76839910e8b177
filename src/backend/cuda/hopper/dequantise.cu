// For a large batch, a weight in kCodes is dequantised once, ahead of a bf16 matmul, and not for every tile
// of rows. The values and the segments are the same, and so are the bits.
#include "backend/cuda/hopper/ring.cuh"

namespace forerun::cuda::tiled {
namespace {

struct DequantiseArgs {
  TileView weights;
  uint4* out;
};

// A block turns one tile into a bf16 tile for each of its groups. The warps work on their own.
__global__ void __launch_bounds__(kConsumers) dequantise_kernel(const __grid_constant__ DequantiseArgs args) {
  constexpr int kWarpPieces = kOperandBytes / kTileWarps / 16;
  __shared__ uint4 slices[kTileWarps][tile_bytes_of(Format::kCodes) / kTileWarps / 16];
  __shared__ uint4 lines[kTileWarps][kWarpPieces];
  let_next_kernel_start();
  const unsigned warp = threadIdx.x / kWarp;
  const int pieces = args.weights.tile_bytes() / kTileWarps / 16;
  const auto* slice = reinterpret_cast<const uint4*>(args.weights.data) +
                      (std::size_t{blockIdx.x} * kTileWarps + warp) * pieces;
  for (unsigned i = lane(); i < pieces; i += kWarp) slices[warp][i] = __ldcs(slice + i);
  wait_for_earlier_kernels();  // the last matmul may still read `out`
#pragma unroll
  for (int group = 0; group < kCodeGroups; ++group) {
    __syncwarp();
    GroupOperands operands;
    widen_codes<Format::kCodes>(args.weights.codes,
                                WarpSlice::at<Format::kCodes>(shared_address(slices[warp])), group, operands);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      uint4& piece = lines[warp][(lane() / 4 + i % 2 * 8) * 8 + (i / 2 ^ lane() / 4)];
      reinterpret_cast<std::uint32_t*>(&piece)[lane() % 4] =
          multiply_pairs(operands[i / 4][i % 4], pack_pair(kSumGain, kSumGain));
    }
    __syncwarp();
    uint4* out =
        args.out + ((std::size_t{blockIdx.x} * kCodeGroups + group) * kTileWarps + warp) * kWarpPieces;
#pragma unroll
    for (int i = 0; i < kWarpPieces; i += kWarp) out[i + lane()] = lines[warp][i + lane()];
  }
}

}  // namespace

void dequantise_and_multiply(Stream& stream, Args args) {
  Product& product = args.product;
  stream.launch<dequantise_kernel>(
      {dim3(product.strips * product.weights.depth_tiles), kConsumers},
      DequantiseArgs{product.weights, static_cast<uint4*>(product.bf16_scratch)});
  product.weights = {static_cast<const char*>(product.bf16_scratch),
                     kCodeGroups * product.weights.depth_tiles, Precision::kBf16, Format::kBf16};
  args.segment_unit = kCodeGroups;
  multiply_wide(stream, args);
}

}  // namespace forerun::cuda::tiled
