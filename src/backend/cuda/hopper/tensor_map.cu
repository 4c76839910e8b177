#include "backend/cuda/hopper/tensor_map.cuh"

#include <array>

#include "backend/cuda/stream.cuh"
#include "base/check.h"

namespace forerun::cuda {
namespace {

struct Axis {
  int size;
  int stride;  // in elements
  int box;
};

// The axes are in order of their strides, and the first has a stride of 1.
template <int Rank>
CUtensorMap describe(void* data, int element_bytes, const Axis (&axes)[Rank]) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "to reach its driver");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  std::array<cuuint64_t, Rank> sizes;
  std::array<cuuint64_t, Rank> strides;
  std::array<cuuint32_t, Rank> box;
  std::array<cuuint32_t, Rank> steps;
  for (int i = 0; i < Rank; ++i) {
    sizes[i] = axes[i].size;
    strides[i] = static_cast<cuuint64_t>(axes[i].stride) * element_bytes;
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  CUtensorMap map;
  const CUresult status = encode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, Rank, data,
      sizes.data(), &strides[1], box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  FORERUN_CHECK(status == CUDA_SUCCESS);
  return map;
}

}  // namespace

CUtensorMap describe_lines(RawMatrix matrix, int element_bytes, int box_rows) {
  return describe(matrix.data, element_bytes,
                  {Axis{matrix.cols, 1, 128 / element_bytes}, Axis{matrix.rows, matrix.stride, box_rows}});
}

CUtensorMap describe_heads(RawMatrix matrix, int width, int box_heads, int box_rows) {
  return describe(matrix.data, 2,
                  {Axis{width, 1, 64}, Axis{matrix.cols / width, width, box_heads},
                   Axis{matrix.rows, matrix.stride, box_rows}});
}

}  // namespace forerun::cuda
