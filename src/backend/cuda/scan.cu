// The delta rule. A block has one strip in its registers, and neighbouring lanes share a column.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {
namespace {

constexpr int kColumnLanes = 4;  // so a warp reads whole sectors of the state
constexpr int kOwnRows = kWidestDeltaKey / kColumnLanes;

struct ColumnStrip {
  int rows;
  float at[kOwnRows];

  __device__ static int col() { return static_cast<int>(threadIdx.x / kColumnLanes); }
  __device__ static int row(int i) { return i * kColumnLanes + static_cast<int>(threadIdx.x % kColumnLanes); }

  // Rows that do not exist are zeros.
  __device__ void read(const float* from, int stride, float (&to)[kOwnRows]) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) to[i] = from != nullptr && row(i) < rows ? from[row(i) * stride] : 0;
  }

  __device__ float dot(const float (&with)[kOwnRows]) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) sums[i % 4] = fmaf(at[i], with[i], sums[i % 4]);
    return warp_sum<kColumnLanes>(sums[0] + sums[1] + (sums[2] + sums[3]));
  }

  __device__ void load(const float* from) { read(from != nullptr ? from + col() : nullptr, kStripCols, at); }
  __device__ void store(float* to) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (row(i) < rows) to[row(i) * kStripCols + col()] = at[i];
    }
  }

  __device__ void step(const DeltaStep& token) {
    const bool is_used = col() < token.cols;
    float key[kOwnRows];
    float query[kOwnRows];
    read(token.key, 1, key);
    read(token.out != nullptr ? token.query : nullptr, 1, query);
    const float delta = ((is_used ? token.value[col()] : 0) - dot(key) * token.decay) * token.rate;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) at[i] = fmaf(key[i], delta, at[i] * token.decay);
    if (token.out == nullptr) return;
    const float out = dot(query);
    if (is_used && row(0) == 0) token.out[col()] = out;
  }
};

__global__ void __launch_bounds__(kStripCols* kColumnLanes) scan_kernel(const __grid_constant__ ScanJob job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  ColumnStrip strip;
  strip.rows = job.pass.cache.shape.key_width;
  Scan<ColumnStrip>(job, static_cast<int>(blockIdx.x), strip)();
}

}  // namespace

void scan(Stream& stream, const ScanJob& job) {
  stream.launch<scan_kernel>({dim3(job.items()), kStripCols * kColumnLanes}, job);
}

}  // namespace forerun::cuda
