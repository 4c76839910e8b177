// The wide schedule, for many rows: a persistent kernel. A block takes one strip and tile of rows after the
// other, so the next one's tiles arrive during its epilogue. The L2 cache would bound it, so blocks work in
// pairs that share their rows by TMA multicast.
#include <climits>

#include "backend/cuda/hopper/channel.cuh"
#include "backend/cuda/hopper/sum_segment.cuh"

namespace forerun::cuda::tiled {
namespace {

constexpr int kWideThreads = kConsumers + 128;  // only a whole warpgroup can give up its registers
constexpr int kRowStep = 64;                    // a tile's rows are a multiple of this
constexpr int kSliceRows = 32;
constexpr int kBandTiles = 8;

// A block's unit of work, with what its epilogue reads. One without rows ends the block.
struct alignas(16) OutputTile {
  RowSpan rows;
  int strip;
  float row_scales[256];
  float weight_scales[kTileCols];
  float bias[kTileCols];
};

// Looking up an expert's rows would stall the TMA pipeline, so a separate warp queues the tiles ahead.
struct TileQueue {
  static constexpr int kSlots = 4;
  OutputTile tiles[kSlots];
  Channel<kSlots> channel;

  // Waits for a tile, and returns its number of rows. A whole warp calls it.
  __device__ int await(unsigned index) const {
    channel.await_full(index);
    return uniform((*this)[index].rows.end - (*this)[index].rows.first);
  }
  __device__ const OutputTile& operator[](unsigned index) const { return tiles[index % kSlots]; }
};

constexpr int kTailBytes = kBarrierBytes + sizeof(TileQueue);

// The registers hold one accumulator for 256 rows, or two for 192: the current segment and the total. FP8 by
// block and quantised weights need further registers. W8A8's integer sums are the same in any order, so it
// can ignore the segments.
constexpr int most_rows(Format format, bool has_segments) {
  if (format == Format::kFp8 || has_codes(format)) return 128;
  return has_segments && format != Format::kW8A8 ? 192 : 256;
}

// Sums all inputs for the tile's first `Rows` rows. With two accumulators, meanwhile(true) must finish the
// previous tile's epilogue, since `total` is updated next.
template <int Rows, class S>
__device__ void sum_in_turn(const Args& args, Ring<S, true>& ring, typename S::Sums& all, auto meanwhile) {
  auto& total = reinterpret_cast<typename S::Sum(&)[Rows / 2]>(all);
  if constexpr (S::kRows == 256) {
    sum_segment(ring, args.product.weights.depth_tiles, total, meanwhile);
  } else {
    typename S::Sum sums[Rows / 2] = {};
    for (int segment = 0; segment < args.segments; ++segment) {
      sum_segment(ring, args.segment_start(segment + 1) - args.segment_start(segment), sums, meanwhile);
#pragma unroll
      for (int i = 0; i < Rows / 2; ++i) total[i] += sums[i];
    }
  }
}

// The last tile of an expert is mostly short, so it takes the smallest wgmma that covers its rows.
template <int Rows, class S>
__device__ void sum_rows(const Args& args, Ring<S, true>& ring, int rows, typename S::Sums& total) {
  if constexpr (Rows > kRowStep) {
    if (rows <= Rows - kRowStep) return sum_rows<Rows - kRowStep>(args, ring, rows, total);
  }
  sum_in_turn<Rows>(args, ring, total, [](bool) {});
}

// Runs the epilogue for one slice of the rows, and zeroes their totals.
template <class S, int Slice = 0>
__device__ void write_slice(const Writer<S>& writer, int slice, typename S::Sums& total) {
  if constexpr (Slice < S::kRows / kSliceRows) {
    if (slice != Slice) return write_slice<S, Slice + 1>(writer, slice, total);
    auto& own = reinterpret_cast<typename S::Sum(&)[kSliceRows / 2]>(total[Slice * kSliceRows / 2]);
    writer.write_some(Slice * kSliceRows / 8, own);
#pragma unroll
    for (int i = 0; i < kSliceRows / 2; ++i) own[i] = 0;
  }
}

template <class S>
__device__ void write_rest(const Writer<S>& writer, int slices, typename S::Sums& total) {
#pragma unroll
  for (int slice = 0; slice < S::kRows / kSliceRows; ++slice) {
    if (slice < slices) write_slice(writer, slice, total);
  }
}

// Output tiles are ordered in bands of rows. Those that run at the same time then cover about a square, and
// share both operands in the L2 cache. With an odd number of strips, the last one's partner gets a strip past
// the end.
template <class S>
__device__ void queue_tiles(const Args& args, TileQueue& queue) {
  const Product& product = args.product;
  const int row_tiles = product.tiles.max_count(args.tile_rows);
  const int pairs = ceil_div(product.strips, 2);
  const auto copy = [](float* to, const float* from, int count) {
    for (int i = lane(); i < count; i += kWarp) copy_word_async(shared_address(to + i), from + i, true);
  };
  if (S::kHasScales || product.tiles.group_count > 1) wait_for_earlier_kernels();
  unsigned index = 0;
  for (int item = static_cast<int>(blockIdx.x / 2); item < row_tiles * pairs;
       item += static_cast<int>(gridDim.x / 2)) {
    const int band = item / (kBandTiles * pairs) * kBandTiles;
    const int height = min(kBandTiles, row_tiles - band);
    const int in_band = item - band * pairs;
    const int strip = in_band / height * 2 + static_cast<int>(blockIdx.x % 2);
    RowSpan rows = product.tiles.find(band + in_band % height, args.tile_rows);
    rows.end = min(rows.end, rows.first + args.tile_rows);
    if (rows.first == rows.end) continue;
    OutputTile& tile = queue.tiles[index % queue.kSlots];
    if (lane() == 0) tile.rows = rows, tile.strip = strip;
    const TileFactors factors =
        product.factors(rows.group, min(strip, product.strips - 1), product.row_scales + rows.first);
    if constexpr (S::kHasScales) copy(tile.row_scales, factors.row_scales, rows.end - rows.first);
    if constexpr (S::kScalesOutputs) copy(tile.weight_scales, factors.weight_scales, kTileCols);
    if (product.bias != nullptr) copy(tile.bias, factors.bias, kTileCols);
    queue.channel.publish(index++);
    queue.channel.await_empty(index);
  }
  if (lane() == 0) queue.tiles[index % queue.kSlots].rows = {};
  queue.channel.publish(index);
}

template <class S>
__device__ void produce(const Args& args, Ring<S, true> ring, const TileQueue& queue) {
  const Product& product = args.product;
  const std::uint64_t policy = cache_policy(product.in.rows <= ring.rows);
  for (unsigned index = 0;; ++index) {
    const int rows = queue.await(index);
    if (rows == 0) return;
    const OutputTile& own = queue[index];
    const int first_row = own.rows.first;
    const char* strip =
        product.weights.strip(own.rows.group * product.strips + min(own.strip, product.strips - 1));
    queue.channel.release(index);
    if (index == 0) {
      const int early = min(ring.stages, product.weights.depth_tiles);
      if (lane() == 0) prefetch_flat(strip, early * product.weights.tile_bytes());
      wait_for_earlier_kernels();
    }
    const bool has_second_half = rows > ring.rows / 2;
    for (int tile = 0; threadIdx.x == kConsumers && tile < product.weights.depth_tiles;
         ++tile, ring.advance()) {
      ring.empty().wait(ring.parity ^ 1);
      ring.fetch_weights(strip, tile, policy, has_second_half ? ring.rows : ring.rows / 2);
      if (has_second_half || blockIdx.x % 2 == 0) ring.fetch_inputs(&args.in, tile, first_row);
    }
    __syncwarp();
  }
}

// With two accumulators, a tile's epilogue runs in slices while the tensor cores sum the next tile's first
// segment.
template <class S>
__device__ void consume(const Args& args, Ring<S, true> ring, const TileQueue& queue) {
  const Product& product = args.product;
  const int thread = static_cast<int>(threadIdx.x);
  const auto await = [&](unsigned index) {
    const int rows = queue.await(index);
    if (S::kLora != Lora::kNone && rows > 0)
      Expand<S>{&product, queue[index].rows, queue[index].strip * (kTileCols / 2) + thread / 4}.load_ahead();
    return rows;
  };
  const auto writer_of = [&](const OutputTile& tile) {
    return Writer<S>(product, tile.rows, tile.strip, thread,
                     {tile.row_scales, tile.weight_scales, tile.bias});
  };
  if constexpr (S::kRows == 256) {
    for (unsigned index = 0;; ++index) {
      const int rows = await(index);
      if (rows == 0) return;
      typename S::Sums total = {};
      sum_rows<S::kRows>(args, ring, rows, total);
      writer_of(queue[index]).write_all(total);
      queue.channel.release(index);
    }
  } else {
    typename S::Sums total = {};
    int slices = 0;  // of the tile before, that are still to be written
    for (unsigned index = 0;; ++index) {
      const auto write = [&](bool all) {
#pragma unroll 1
        for (bool goes_on = true; goes_on && slices > 0; goes_on = all) {
          write_slice(writer_of(queue[index - 1]), --slices, total);
          if (slices == 0) queue.channel.release(index - 1);
        }
      };
      const int rows = await(index);
      if (rows > S::kRows - kRowStep) {
        sum_in_turn<S::kRows>(args, ring, total, write);
      } else {
        if (slices > 0)
          write_rest(writer_of(queue[index - 1]), slices, total), queue.channel.release(index - 1);
        if (rows == 0) return;
        sum_rows<S::kRows - kRowStep>(args, ring, rows, total);
      }
      slices = round_up(rows, kRowStep) / kSliceRows;
    }
  }
}

// One producer and two consumer warpgroups share 504 registers per thread. Widening 12-bit weights beside two
// accumulators needs the most.
template <class S>
constexpr int kConsumerRegisters = S::kFormat == Format::kTwelveBits && S::kRows == 192 ? 240 : 232;

template <class S>
__global__ void __launch_bounds__(kWideThreads, 1) wide_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const Ring<S, true> ring{shared_address(memory), args.stages, args.product.weights.codes, args.tile_rows};
  auto& queue = *reinterpret_cast<TileQueue*>(memory + (ring.barriers() - ring.base) + kBarrierBytes);
  if (threadIdx.x == 0) {
    ring.set_up();
    queue.channel.init(kTileWarps + 1);
    publish_barriers();
    prefetch_map(&args.in);
  }
  load_grid<S::kFormat>(ring.codes);
  __syncthreads();
  cluster_sync();
  if (const int warp = uniform_warp(); warp >= kTileWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(504 - 2 * kConsumerRegisters<S>));
    if (warp == kTileWarps) produce(args, ring, queue);
    if (warp == kTileWarps + 1) queue_tiles<S>(args, queue);
    __syncwarp();
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters<S>));
    wait_for_earlier_kernels();
    let_next_kernel_start();
    consume(args, ring, queue);
    cluster_sync();  // a block must outlive its partner's signals
  }
}

int pair_tiles(const Product& product, int rows) {
  return product.tiles.max_count(rows) * ceil_div(product.strips, 2);
}

// Chooses the tile height with the shortest total time. Every tile also costs about as much as 40 more rows.
int choose_tile_rows(const Stream& stream, const Product& product, int most) {
  if (product.tiles.group_count > 1) return lesser(round_up(product.usual_rows(), kRowStep), most);
  int best = 0;
  for (int rows = most, least = INT_MAX; rows >= 2 * kRowStep; rows -= kRowStep) {
    const int cost = ceil_div(pair_tiles(product, rows), stream.multiprocessors() / 2) * (rows + 40);
    if (cost < least) least = cost, best = rows;
  }
  return best;
}

template <Format F, int Rows, Lora Adapter = Lora::kNone>
void launch_wide(Stream& stream, Args args) {
  const Product& product = args.product;
  if constexpr (Adapter == Lora::kNone) {
    if (product.shrink.lora.rank > 0) return launch_wide<F, Rows, Lora::kReady>(stream, args);
  }
  using S = Shape<F, Rows, kTileWarps, Adapter>;
  shrink_first(stream, product);
  args.tile_rows = choose_tile_rows(stream, product, Rows);
  const int stage = stage_bytes<S>(product.weights.codes, args.tile_rows);
  args.stages = lesser((stream.max_shared_bytes() - kTailBytes - S::kGridBytes) / stage, kMaxStages + 0);
  args.in = describe_rows(product, args.tile_rows / 2);
  stream.launch<wide_kernel<S>>(
      {.grid = dim3(2 * lesser(pair_tiles(product, args.tile_rows), stream.multiprocessors() / 2)),
       .threads = kWideThreads,
       .shared_bytes = args.stages * stage + kTailBytes,
       .cluster = 2},
      args);
}

}  // namespace

// A tower's matmuls are shallow, so they gain more from overlapping the epilogue than from taller tiles.
void multiply_wide(Stream& stream, Args args) {
  with_format(args.product.weights, [&]<Format F> {
    args.segments > 1 || args.product.has_many_rows ? launch_wide<F, most_rows(F, true)>(stream, args)
                                                    : launch_wide<F, most_rows(F, false)>(stream, args);
  });
}

}  // namespace forerun::cuda::tiled
