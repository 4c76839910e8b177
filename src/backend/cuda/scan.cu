// The delta rule. A warp has one strip, and each of its threads a column in registers.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {
namespace {

static_assert(kStripCols == kWarp);

struct ColumnStrip {
  int rows;
  float at[kWidestDeltaKey];

  template <class Visit>
  __device__ void for_each_row(Visit visit) const {
#pragma unroll
    for (int row = 0; row < kWidestDeltaKey; ++row) {
      if (row < rows) visit(row);
    }
  }

  __device__ void load(const float* from) {
    for_each_row([&](int row) { at[row] = from != nullptr ? from[row * kStripCols + threadIdx.x] : 0; });
  }
  __device__ void store(float* to) const {
    for_each_row([&](int row) { to[row * kStripCols + threadIdx.x] = at[row]; });
  }

  __device__ void step(const DeltaStep& token) {
    const bool is_used = static_cast<int>(threadIdx.x) < token.cols;
    const auto total = [](const float (&sums)[4]) { return sums[0] + sums[1] + (sums[2] + sums[3]); };
    float recalled[4] = {};
    for_each_row([&](int row) { recalled[row % 4] = fmaf(at[row], token.key[row], recalled[row % 4]); });
    const float delta =
        ((is_used ? token.value[threadIdx.x] : 0) - total(recalled) * token.decay) * token.rate;
    float out[4] = {};
    for_each_row([&](int row) {
      at[row] = fmaf(token.key[row], delta, at[row] * token.decay);
      out[row % 4] = fmaf(at[row], token.query[row], out[row % 4]);
    });
    if (is_used && token.out != nullptr) token.out[threadIdx.x] = total(out);
  }
};

__global__ void __launch_bounds__(kWarp) scan_kernel(const __grid_constant__ ScanJob job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  ColumnStrip strip;
  strip.rows = job.pass.cache.shape.key_width;
  Scan<ColumnStrip>(job, static_cast<int>(blockIdx.x), strip)();
}

}  // namespace

void scan(Stream& stream, const ScanJob& job) { stream.launch<scan_kernel>({dim3(job.items()), kWarp}, job); }

}  // namespace forerun::cuda
