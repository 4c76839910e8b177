// Chooses a matmul's split-K factor and its schedule.
#include "backend/cuda/hopper/ring.cuh"

#include "base/check.h"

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
  while (segments < kMaxSegments && strips * segments < (segments == 1 ? least_alone : 192) &&
         product.weights.depth_tiles >= 4 * segments)
    segments *= 2;
  return segments;
}

}  // namespace

CUtensorMap describe_rows(const Product& product, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "to reach its driver");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const Inputs in = product.in;
  const int element_bytes = keeps_bytes(product.weights.precision) ? 1 : 2;
  const cuuint64_t extent[] = {static_cast<cuuint64_t>(in.cols), static_cast<cuuint64_t>(in.rows)};
  const cuuint64_t stride[] = {static_cast<cuuint64_t>(in.stride) * element_bytes};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kLineBytes / element_bytes),
                            static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t step[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2,
             in.data, extent, stride, box, step, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  FORERUN_CHECK(status == CUDA_SUCCESS);
  return map;
}

}  // namespace tiled

void multiply_on_hopper(Stream& stream, const Product& product) {
  const tiled::Args args{.segments = tiled::segments_of(product), .product = product};
  const bool fills_gpu = product.strips * ceil_div(product.in.rows, 128) >= stream.multiprocessors() * 3 / 4;
  product.usual_rows() > 64 && fills_gpu ? tiled::multiply_wide(stream, args)
                                         : tiled::multiply_spread(stream, args);
}

}  // namespace forerun::cuda
