// RMSNorm and the copy of rows, with a block for each row.
#include "backend/cuda/hoisting.cuh"
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/rms_norm.cuh"
#include "base/option_error.h"

namespace forerun::cuda {
namespace {

constexpr int kMaxNormCols = 32'768;

// Each thread holds `Octets` octets, so the row is read once and all loads are in flight together.
template <int Octets>
__global__ void __launch_bounds__(1024) norm_kernel(RmsNormOp args) {
  __shared__ float chunk_squares[kMaxNormCols / kChunkCols];
  let_next_kernel_start();
  const int source = args.rows.source(row_from_end());
  const int target = args.rows.target(row_from_end());
  const int cols = args.in.cols;
  const bool copies = args.norm.scale == nullptr;
  const auto col_of = [](int octet) { return static_cast<int>(octet * blockDim.x + threadIdx.x) * 8; };
  Octet scale[Octets];
  Octet x[Octets];
#pragma unroll
  for (int i = 0; i < Octets; ++i)
    scale[i] = copies ? Octet{{1, 1, 1, 1, 1, 1, 1, 1}} : Octet::of(args.norm.scale, col_of(i), cols);
  const float* in = hoisted(args.in.row<float>(source));
  char* out = hoisted(static_cast<char*>(args.out.data) + target * args.out.row_bytes());
  wait_for_earlier_kernels();
  if (target < 0) return;
#pragma unroll
  for (int i = 0; i < Octets; ++i) x[i] = Octet::of(in, col_of(i), cols);

  float factor = 1;
  if (!copies) {
#pragma unroll
    for (int i = 0; i < Octets; ++i) {
      const float squares = x[i].chunk_squares();
      if (lane() % kChunkLanes == 0) chunk_squares[col_of(i) / kChunkCols] = squares;
    }
    __syncthreads();
    factor = inverse_rms_of(chunk_squares, cols, args.norm.epsilon);
  }
#pragma unroll
  for (int i = 0; i < Octets; ++i) {
    const int col = col_of(i);
    if (col >= cols) break;
    Octet value = x[i].normed(factor, scale[i], cols - col);
    if (args.norm.shift != nullptr) [[unlikely]] {
#pragma unroll
      for (int j = 0; j < 8; ++j) value.at[j] += col + j < cols ? args.norm.shift[col + j] : 0;
    }
    if (args.out.type == DType::kF32) {
      reinterpret_cast<float4*>(out)[col / 4] = {value.at[0], value.at[1], value.at[2], value.at[3]};
      reinterpret_cast<float4*>(out)[col / 4 + 1] = {value.at[4], value.at[5], value.at[6], value.at[7]};
    } else {
      reinterpret_cast<uint4*>(out)[col / 8] = value.in_bf16();
    }
  }
}

template <int Octets>
void launch_norm(Stream& stream, const RmsNormOp& args) {
  stream.launch<norm_kernel<Octets>>(
      {dim3(args.rows.steps(args.out)), round_up(ceil_div(args.in.cols, 8 * Octets), kWarp)}, args);
}

}  // namespace

void run(Stream& stream, const RmsNormOp& op) {
  if (op.in.cols > kMaxNormCols)
    throw OptionError("a norm is wider than the CUDA back end's 32,768; use --device cpu");
  // Few rows are bound by a thread's latency, and many by the loads in flight.
  if (op.in.cols <= 8192 && op.rows.steps(op.out) <= stream.multiprocessors())
    return launch_norm<1>(stream, op);
  op.in.cols <= 16384 ? launch_norm<2>(stream, op) : launch_norm<4>(stream, op);
}

// The norm kernel copies when it has no scale.
void run(Stream& stream, const CopyRowsOp& op) { run(stream, RmsNormOp{op.in, {}, op.out, op.rows}); }

}  // namespace forerun::cuda
