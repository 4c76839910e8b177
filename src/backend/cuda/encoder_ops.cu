// LayerNorm and the tanh GELU, with loads of 16 bytes. An encoder runs them on thousands of rows in every
// layer.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {
namespace {

constexpr int kNormWarps = 4;
constexpr int kNormQuads = 10;  // of a lane, so a warp's registers hold a row of up to 1,280 values
constexpr int kGeluThreads = 256;
constexpr int kGeluQuads = 5;

// Stores a row's elements from `col` on. Those past its columns become zeros.
__device__ void store_quad(Matrix out, int row, int col, float4 values) {
  const auto own = [&](int i, float value) { return col + i < out.cols ? value : 0; };
  values = {values.x, own(1, values.y), own(2, values.z), own(3, values.w)};
  if (out.type == DType::kF32) {
    *reinterpret_cast<float4*>(out.row<float>(row) + col) = values;
  } else {
    *reinterpret_cast<uint2*>(out.row<Bf16>(row) + col) = {pack_pair(values.x, values.y),
                                                           pack_pair(values.z, values.w)};
  }
}

__device__ float4 load_quad(const float* row, int col, int cols) {
  return col < cols ? *reinterpret_cast<const float4*>(row + col) : float4{};
}

// A warp takes a row.
__global__ void __launch_bounds__(kNormWarps* kWarp)
    layer_norm_kernel(const __grid_constant__ LayerNormOp op) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int row = row_from_end() * kNormWarps + uniform_warp();
  if (row >= op.values.rows) return;
  const int cols = op.values.cols;
  const auto col_of = [](int quad) { return 4 * (quad * kWarp + lane()); };
  float4 x[kNormQuads];
#pragma unroll
  for (int i = 0; i < kNormQuads; ++i) x[i] = load_quad(op.values.row<float>(row), col_of(i), cols);
  float sum = 0;
#pragma unroll
  for (const float4& own : x) sum += own.x + own.y + own.z + own.w;
  const float mean = warp_sum(sum) / static_cast<float>(cols);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kNormQuads; ++i) {
    const auto centred = [&](int j, float value) { return col_of(i) + j < cols ? value - mean : 0; };
    x[i] = {centred(0, x[i].x), centred(1, x[i].y), centred(2, x[i].z), centred(3, x[i].w)};
    squares += x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w;
  }
  const float factor = 1 / sqrtf(warp_sum(squares) / static_cast<float>(cols) + op.norm.epsilon);
#pragma unroll
  for (int i = 0; i < kNormQuads; ++i) {
    const float4 scale = load_quad(op.norm.scale, col_of(i), cols);
    const float4 shift = load_quad(op.norm.shift, col_of(i), cols);
    x[i] = {x[i].x * factor * scale.x + shift.x, x[i].y * factor * scale.y + shift.y,
            x[i].z * factor * scale.z + shift.z, x[i].w * factor * scale.w + shift.w};
  }
#pragma unroll
  for (int i = 0; i < kNormQuads; ++i) {
    if (col_of(i) < cols) store_quad(op.out, row, col_of(i), x[i]);
  }
}

// The grid is (row, part of the row).
__global__ void __launch_bounds__(kGeluThreads) tanh_gelu_kernel(const __grid_constant__ ActivationOp op) {
  constexpr float kLinear = kGeluGate.linear;
  constexpr float kCubic = kGeluGate.cubic;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const auto col_of = [](int quad) {
    return 4 * static_cast<int>((blockIdx.y * kGeluQuads + quad) * kGeluThreads + threadIdx.x);
  };
  const auto gelu = [](float x) { return x * sigmoid_fast(x * fmaf(kCubic * x, x, kLinear)); };
  float4 x[kGeluQuads];
#pragma unroll
  for (int i = 0; i < kGeluQuads; ++i)
    x[i] = load_quad(op.in.row<float>(row_from_end()), col_of(i), op.out.cols);
#pragma unroll
  for (int i = 0; i < kGeluQuads; ++i) {
    if (col_of(i) < op.out.cols)
      store_quad(op.out, row_from_end(), col_of(i), {gelu(x[i].x), gelu(x[i].y), gelu(x[i].z), gelu(x[i].w)});
  }
}

}  // namespace

void run(Stream& stream, const LayerNormOp& op) {
  if (op.values.cols > 4 * kNormQuads * kWarp) return launch_portable(stream, op);
  stream.launch<layer_norm_kernel>({dim3(ceil_div(op.values.rows, kNormWarps)), kNormWarps * kWarp}, op);
}

void run(Stream& stream, const ActivationOp& op) {
  if (op.function != ActivationOp::Function::kTanhGelu || op.gain != 1) return launch_portable(stream, op);
  stream.launch<tanh_gelu_kernel>(
      {dim3(op.out.rows, ceil_div(op.out.cols, 4 * kGeluQuads * kGeluThreads)), kGeluThreads}, op);
}

}  // namespace forerun::cuda
