// The wide schedule, for many rows: a persistent kernel. A block takes one strip and tile of rows after the
// other, so the next one's tiles arrive during its epilogue. The L2 cache would bound it, so blocks work in
// pairs that share their rows by TMA multicast.
#include "backend/cuda/hopper/ring.cuh"

namespace forerun::cuda::tiled {
namespace {

constexpr int kWideThreads = kConsumers + 128;  // only a whole warpgroup can give up its registers
constexpr int kWideRoom = 224 * 1024;

// Several segments need a second accumulator, which leaves registers for tiles of only 128 rows. W8A8's do
// not, since integer sums are the same in any order.
bool needs_second_sums(const Args& args) {
  return args.segments > 1 && args.product.weights.precision != Precision::kW8A8;
}

template <class S>
__device__ void sum_in_turn(const Args& args, Ring<S, true>& ring, typename S::Sums& total) {
  if constexpr (S::kRows > 128 || S::kFormat == Precision::kW8A8) {
    sum_segment(ring, args.product.weights.depth_tiles, total);
  } else {
    typename S::Sums sums = {};
    for (int segment = 0; segment < args.segments; ++segment) {
      sum_segment(ring, args.segment_start(segment + 1) - args.segment_start(segment), sums);
#pragma unroll
      for (int i = 0; i < S::kRows / 2; ++i) total[i] += sums[i];
    }
  }
}

// Calls visit(rows, strip) for each of the block's output tiles. Neighbouring pairs take the same strips, and
// so share them in the L2 cache. With an odd number of strips, the last one's partner gets a strip past the
// end.
template <class S, class Visit>
__device__ void for_each_piece(const Product& product, Visit visit) {
  const int row_tiles = product.tiles.max_count(S::kRows);
  for (unsigned item = blockIdx.x / 2; item < row_tiles * ceil_div(product.strips, 2);
       item += gridDim.x / 2) {
    const RowSpan rows = product.tiles.find<S::kRows>(static_cast<int>(item % row_tiles));
    if (rows.first != rows.end) visit(rows, static_cast<int>(item / row_tiles * 2 + blockIdx.x % 2));
  }
}

template <class S>
__global__ void __launch_bounds__(kWideThreads, 1) wide_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const Product& product = args.product;
  Ring<S, true> ring{shared_address(memory), args.stages, product.weights.codes};
  if (threadIdx.x == 0) {
    ring.set_up();
    publish_barriers();
    prefetch_map(&args.in);
  }
  __syncwarp();
  cluster_sync();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (const int warp = uniform_warp(); warp >= kTileWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    const std::uint64_t policy = cache_policy(product.in.rows <= S::kRows);
    if (warp == kTileWarps) {
      for_each_piece<S>(product, [&](RowSpan rows, int strip) {
        const char* tiles =
            product.weights.strip(rows.group * product.strips + min(strip, product.strips - 1));
        for (int tile = 0; threadIdx.x == kConsumers && tile < product.weights.depth_tiles;
             ++tile, ring.advance()) {
          ring.empty().wait(ring.parity ^ 1);
          ring.fetch_weights(tiles, tile, policy);
          ring.fetch_inputs(&args.in, tile, rows.first);
        }
        __syncwarp();
      });
    }
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    for_each_piece<S>(product, [&](RowSpan rows, int strip) {
      if constexpr (S::kLora != Lora::kNone)
        Expand<S>{product, rows, strip * (kTileCols / 2) + static_cast<int>(threadIdx.x) / 4}.load_ahead();
      typename S::Sums sums = {};
      sum_in_turn(args, ring, sums);
      Writer<S>(product, rows, strip, static_cast<int>(threadIdx.x), product.row_scales + rows.first)
          .write_all(sums);
    });
    cluster_sync();  // a block must outlive its partner's signals
  }
}

int pair_pieces(const Product& product, int rows) {
  return product.tiles.max_count(rows) * ceil_div(product.strips, 2);
}

template <Precision Format, int Rows, Lora Adapter = Lora::kNone>
void launch_wide(Stream& stream, Args args) {
  if constexpr (Adapter == Lora::kNone) {
    if (args.product.shrink.lora.rank > 0) return launch_wide<Format, Rows, Lora::kReady>(stream, args);
  }
  using S = Shape<Format, Rows, kTileWarps, Adapter>;
  shrink_first(stream, args.product);
  const int stage = stage_bytes<S>(args.product.weights.codes);
  args.stages = kWideRoom / stage;
  args.in = describe_rows(args.product, Rows / 2);
  stream.launch<wide_kernel<S>>(
      {.grid = dim3(2 * lesser(pair_pieces(args.product, Rows), stream.multiprocessors() / 2)),
       .threads = kWideThreads,
       .shared_bytes = args.stages * stage + kBarrierBytes,
       .cluster = 2},
      args);
}

}  // namespace

void multiply_wide(Stream& stream, Args args) {
  const auto waves = [&](int rows) {
    return ceil_div(pair_pieces(args.product, rows), stream.multiprocessors() / 2);
  };
  // Twice the rows take about 1.8 times as long.
  const bool doubles =
      !needs_second_sums(args) && args.product.usual_rows() > 128 && 18 * waves(256) <= 10 * waves(128);
  with_format(args.product.weights, [&]<Precision Format> {
    if constexpr (Format == Precision::kBf16 || Format == Precision::kW8A8) {
      if (doubles) return launch_wide<Format, 256>(stream, args);
    }
    launch_wide<Format, 128>(stream, args);
  });
}

}  // namespace forerun::cuda::tiled
