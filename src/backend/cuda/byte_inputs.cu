// Quantises a matmul's inputs to int8 or FP8, with a scale per row. That needs the row's largest magnitude,
// so it cannot be an epilogue of the matmul before, whose blocks each have a few columns.
#include <cfloat>

#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"
#include "base/fp8.h"

namespace forerun::cuda {
namespace {

constexpr int kPieces = 4;  // pieces of 8 inputs that a thread keeps in registers between the two passes
constexpr int kMaxThreads = 512;

struct RoundArgs {
  Matrix in;
  ByteInputs out;
  bool to_fp8;
};

// The largest magnitude in each half of four words, compared as integers so that a NaN wins and reaches the
// results.
__device__ std::uint32_t magnitudes_of(uint4 pairs) {
  constexpr std::uint32_t kSizes = 0x7fff7fffU;
  return __vmaxu2(__vmaxu2(pairs.x & kSizes, pairs.y & kSizes), __vmaxu2(pairs.z & kSizes, pairs.w & kSizes));
}

// Quantises a pair of bf16 to two bytes, in the lower half of the result.
__device__ std::uint32_t round_pair(std::uint32_t pair, float factor, bool to_fp8) {
  const float first = first_of(pair) * factor;
  const float second = second_of(pair) * factor;
  if (!kIsHopper || !to_fp8) return __byte_perm(__float2int_rn(first), __float2int_rn(second), 0x40);
  std::uint16_t bytes = 0;
  if constexpr (kIsHopper)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(second), "f"(first));
  return bytes;
}

__global__ void __launch_bounds__(kMaxThreads) round_kernel(const __grid_constant__ RoundArgs args) {
  __shared__ std::uint32_t warp_tops[kMaxThreads / kWarp];
  let_next_kernel_start();
  const int row = row_from_end();
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const int pieces = ceil_div(args.in.cols, 8);
  const auto* in = reinterpret_cast<const uint4*>(args.in.row<Bf16>(row));
  wait_for_earlier_kernels();
  uint4 kept[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i)
    kept[i] = thread + i * threads < pieces ? in[thread + i * threads] : uint4{};
  std::uint32_t top = 0;
#pragma unroll
  for (const uint4 pairs : kept) top = __vmaxu2(top, magnitudes_of(pairs));
  for (int piece = thread + kPieces * threads; piece < pieces; piece += threads)
    top = __vmaxu2(top, magnitudes_of(in[piece]));
  top = __reduce_max_sync(kWholeWarp, max(top >> 16, top & 0xffffU));
  if (thread % kWarp == 0) warp_tops[thread / kWarp] = top;
  __syncthreads();
  top = __reduce_max_sync(kWholeWarp, thread % kWarp < threads / kWarp ? warp_tops[thread % kWarp] : 0);

  const float scale = first_of(top) / (args.to_fp8 ? kLargestFp8 : 127);
  const float factor = scale >= FLT_MIN ? 1 / scale : 0;
  if (thread == 0) args.out.scales[row] = scale;
  const auto put = [&](int piece, uint4 pairs) {
    const auto four = [&](std::uint32_t a, std::uint32_t b) {
      return __byte_perm(round_pair(a, factor, args.to_fp8), round_pair(b, factor, args.to_fp8), 0x5410);
    };
    reinterpret_cast<uint2*>(args.out.bytes + row * args.in.stride)[piece] = {four(pairs.x, pairs.y),
                                                                              four(pairs.z, pairs.w)};
  };
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (thread + i * threads < pieces) put(thread + i * threads, kept[i]);
  }
  for (int piece = thread + kPieces * threads; piece < pieces; piece += threads) put(piece, in[piece]);
}

}  // namespace

void round_to_bytes(Stream& stream, Matrix in, Precision precision, ByteInputs out) {
  const int threads = lesser(round_up(ceil_div(in.cols, 16), kWarp), kMaxThreads);
  stream.launch<round_kernel>({dim3(in.rows), threads}, RoundArgs{in, out, precision == Precision::kFp8});
}

}  // namespace forerun::cuda
