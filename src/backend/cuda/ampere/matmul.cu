// The matmul for GPUs without Hopper's TMA and thread block clusters. Every output is one running sum over
// its inputs, so the shape of a block changes no bit. Few rows get narrow blocks, which keep all
// multiprocessors reading.
#include "backend/cuda/product.cuh"
#include "base/check.h"

namespace forerun::cuda {
namespace {

__device__ void mma(int (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
using cuda::mma;

// One stage of the cp.async pipeline: a tile's inputs, then a slice of its weights for each warp.
template <class S, int Warps>
struct Stage {
  static constexpr int kThreads = Warps * kWarp;
  static constexpr int kWeightBytes = Warps * tile_bytes_of(S::kFormat) / kTileWarps;
  static constexpr int kBytes = S::kInputBytes + kWeightBytes;
  static constexpr int kCount = lesser(((Warps == kTileWarps ? 98 : 49) * 1024 - S::kGridBytes) / kBytes, 8);

  static_assert(kCount >= 2);

  std::uint32_t base;
  const CodeLayout& codes;

  __device__ static std::uint32_t in_lines(int line, int piece) {
    return line * kLineBytes + (piece ^ line % 8) * 16;
  }

  // Inputs that do not exist arrive as zeros.
  __device__ void fetch(const RawMatrix& in, RowSpan rows, const char* slices, int tile) const {
    const int thread = static_cast<int>(threadIdx.x);
#pragma unroll
    for (int first = 0; first < S::kInputBytes / 16; first += kThreads) {
      const int item = first + thread;
      const int box = item / 8 / S::kRows;
      const int row = item / 8 % S::kRows;
      const int byte = (tile * S::kBoxes + box) * kLineBytes + item % 8 * 16;
      const int size = rows.first + row < rows.end ? min(max(in.cols * S::kInputSize - byte, 0), 16) : 0;
      const std::int64_t at =
          size > 0 ? std::int64_t{rows.first + row} * in.stride * S::kInputSize + byte : 0;
      copy_some_async(base + box * S::kBoxBytes + in_lines(row, item % 8),
                      static_cast<const char*>(in.data) + at, size);
    }
#pragma unroll
    for (int first = 0; first < kWeightBytes; first += 16 * kThreads) {
      const int byte = first + 16 * thread;
      if (byte < Warps * S::slice_bytes(codes))
        copy_async(base + S::kInputBytes + byte, slices + tile * S::tile_bytes(codes) + byte, true);
    }
  }

  __device__ void multiply(typename S::Sum (&sums)[S::kRows / 8][4]) const {
    const std::uint32_t slice = base + S::kInputBytes + threadIdx.x / kWarp * S::slice_bytes(codes);
#pragma unroll
    for (int box = 0; box < S::kBoxes; ++box) {
      GroupOperands operands;
      if constexpr (S::kIsWidened)
        widen_codes<S::kFormat>(codes, WarpSlice::at<S::kFormat>(slice), box, operands);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        std::uint32_t (&a)[4] = operands[step];
        if constexpr (!S::kIsWidened) {
          const uint4 loaded = load_operands(slice + in_lines(lane() % 16, 2 * step + lane() / 16));
          a[0] = loaded.x, a[1] = loaded.y, a[2] = loaded.z, a[3] = loaded.w;
        }
#pragma unroll
        for (int row = 0; row < S::kRows; row += 16) {
          const uint4 b =
              load_operands(base + box * S::kBoxBytes +
                            in_lines(row + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
          mma(sums[row / 8], a, b.x, b.y);
          mma(sums[row / 8 + 1], a, b.z, b.w);
        }
      }
    }
  }
};

// The grid is (row tile, part of a strip).
template <class S, int Warps>
__global__ void __launch_bounds__(Warps* kWarp) narrow_kernel(const __grid_constant__ Product product) {
  using Own = Stage<S, Warps>;
  extern __shared__ __align__(128) unsigned char memory[];
  const RowSpan rows = product.tiles.find(static_cast<int>(blockIdx.x), S::kRows);
  if (rows.first == rows.end) return;
  const int strip = static_cast<int>(blockIdx.y) * Warps / kTileWarps;
  const int first_warp = static_cast<int>(blockIdx.y) * Warps % kTileWarps;
  const char* slices = product.weights.strip(rows.group * product.strips + strip) +
                       first_warp * S::slice_bytes(product.weights.codes);
  const auto stage_of = [&](int tile) {
    return Own{shared_address(memory) + tile % Own::kCount * Own::kBytes, product.weights.codes};
  };

  load_grid<S::kFormat>(product.weights.codes);
  typename S::Sum sums[S::kRows / 8][4] = {};
  for (int tile = 1 - Own::kCount; tile < product.weights.depth_tiles; ++tile) {
    await_copies<Own::kCount - 2>();
    __syncthreads();
    const int ahead = tile + Own::kCount - 1;
    if (ahead < product.weights.depth_tiles) stage_of(ahead).fetch(product.in, rows, slices, ahead);
    commit_copies();
    if (tile >= 0) stage_of(tile).multiply(sums);
  }
  Writer<S>(product, rows, strip, first_warp * kWarp + static_cast<int>(threadIdx.x),
            product.factors(rows.group, strip, product.row_scales + rows.first))
      .write_all(reinterpret_cast<typename S::Sums&>(sums));
}

template <Format F, int Rows, int Warps>
void launch_narrow(Stream& stream, const Product& product) {
  using S = Shape<F, Rows, kTileWarps, Lora::kReady>;
  using Own = Stage<S, Warps>;
  stream.launch<narrow_kernel<S, Warps>>(
      {.grid = dim3(product.tiles.max_count(Rows), product.strips * kTileWarps / Warps),
       .threads = Own::kThreads,
       .shared_bytes = Own::kCount * Own::kBytes},
      product);
}

}  // namespace

void multiply_on_ampere(Stream& stream, const Product& product) {
  FORERUN_CHECK(product.weights.precision != Precision::kFp8);
  shrink_first(stream, product);
  with_format(product.weights, [&]<Format F> {
    if constexpr (!is_fp8(F)) {
      if (product.usual_rows() <= 16) return launch_narrow<F, 16, 2>(stream, product);
      if (product.usual_rows() <= 128) return launch_narrow<F, 32, 4>(stream, product);
      launch_narrow<F, F == Format::kCodes || F == Format::kLowBits ? 64 : 128, kTileWarps>(stream, product);
    }
  });
}

}  // namespace forerun::cuda
