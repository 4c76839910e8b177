// Chooses a matmul's split-K factor and its schedule.
#include "backend/cuda/hopper/ring.cuh"

namespace forerun::cuda {
namespace tiled {
namespace {

// The split-K factor: enough for about two blocks on each of an H100's multiprocessors, with at least two
// tiles each. Long blocks must spread more evenly than short ones, but in bf16 a single segment allows the
// widest tiles. It must not depend on the actual GPU or on the number of rows, since the segments decide the
// bits. Capping it at four would speed up a few shapes at 32 or 64 rows, but slow down plain decoding.
int segments_of(const Product& product) {
  // A MoE row uses about 8 experts.
  const int strips = product.strips * lesser(product.tiles.group_count, 8);
  // With few rows, an MXFP4 strip is split between two blocks.
  const int least_alone = product.weights.codes.has_floats                ? 128
                          : product.weights.precision != Precision::kBf16 ? 256
                                                                          : 192;
  int segments = 1;
  while (!product.has_many_rows && segments < kMaxSegments &&
         strips * segments < (segments == 1 ? least_alone : 192) &&
         product.weights.depth_tiles >= 4 * segments)
    segments *= 2;
  while (product.weights.format == Format::kFp8ByOutput &&
         product.weights.depth_tiles > kMaxFp8Tiles * segments)
    segments *= 2;
  return segments;
}

}  // namespace

CUtensorMap describe_rows(const Product& product, int box_rows) {
  return describe_lines(product.in, keeps_bytes(product.weights.precision) ? 1 : 2, box_rows);
}

}  // namespace tiled

void route_and_multiply(Stream& stream, const Product& product, const OwnRouting& routing) {
  tiled::multiply_spread(stream,
                         {.segments = tiled::segments_of(product), .product = product, .routing = routing});
}

void multiply_on_hopper(Stream& stream, const Product& product) {
  const tiled::Args args{.segments = tiled::segments_of(product), .product = product};
  // Dequantising ahead costs as much as about 220 rows, and saves a third of each row's time.
  if (product.bf16_scratch != nullptr && product.in.rows >= 768)
    return tiled::dequantise_and_multiply(stream, args);
  const bool fills_gpu = product.strips * ceil_div(product.in.rows, 128) >= stream.multiprocessors() * 3 / 4;
  product.usual_rows() > 64 && fills_gpu ? tiled::multiply_wide(stream, args)
                                         : tiled::multiply_spread(stream, args);
}

}  // namespace forerun::cuda
