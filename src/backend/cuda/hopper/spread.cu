// The few-row schedule, with split-K over a cluster: a block for each segment, tile of rows and strip, or
// half of a strip.
//
// A separate kernel for a LoRA's A x would cost a few microseconds. So the first clusters of the grid
// compute it while the others multiply, and those poll for it in their epilogue. Blocks start in the order of
// the grid, so a polling block never keeps those clusters from starting. Each such matmul clears the buffer
// of the next.
#include "backend/cuda/hopper/spread_plan.cuh"
#include "backend/cuda/hopper/sum_segment.cuh"
#include "backend/cuda/kernels.cuh"

namespace forerun::cuda::tiled {
namespace {

template <class S>
constexpr int kSpreadThreads = (S::kWarps + 1) * kWarp;

template <class S>
struct StripPart {
  int strip;
  int index;

  __device__ explicit StripPart(const Args& args) {
    const unsigned part = blockIdx.z - (S::kLora == Lora::kNone ? 0 : args.shrink_tiles);
    strip = static_cast<int>(part / (kTileWarps / S::kWarps));
    index = static_cast<int>(part % (kTileWarps / S::kWarps));
  }
};

// The producer thread. Weights depend on no other kernel, so it fetches the first ones before the earlier
// kernels have ended, at a slow pace until `started` says that they have. The consumers fetch the inputs of
// those stages.
template <class S>
__device__ void produce(const Args& args, RowSpan rows, Ring<S, false> ring, int begin, int end,
                        Barrier started) {
  const Product& product = args.product;
  const StripPart<S> part(args);
  const char* strip = product.weights.strip(rows.group * product.strips + part.strip) +
                      part.index * S::tile_bytes(ring.codes);
  const std::uint64_t policy =
      cache_policy(gridDim.y == 1 || (product.tiles.group_count > 1 && S::kRows < 128));
  const int early_end = min(begin + ring.stages, end);
  const std::int64_t start = clock64();
  for (int tile = begin; tile < early_end; ++tile, ring.advance()) {
    while (clock64() - start < std::int64_t{tile - begin} * args.pace && !started.has_completed(0)) continue;
    ring.fetch_weights(strip, tile, policy, product.has_norm() ? 0 : S::kRows);
  }
  if constexpr (is_lossless(S::kFormat) && S::kRows == 64) {
    // With 64 rows, few stages fit in shared memory, so two more tiles are prefetched to the L2 cache.
    for (int tile = early_end; gridDim.y == 1 && tile < min(early_end + 2, end); ++tile)
      prefetch_flat(strip + tile * tile_bytes_of(S::kFormat, ring.codes), S::tile_bytes(ring.codes));
  }
  wait_for_earlier_kernels();
  for (int tile = early_end; tile < end; ++tile, ring.advance()) {
    ring.empty().wait(ring.parity ^ 1);
    ring.fetch_weights(strip, tile, policy);
    ring.fetch_inputs(&args.in, tile, rows.first);
  }
}

// Waits for the earlier kernels. Then the consumer warps fetch the inputs of the ring's first stages
// together.
template <class S>
__device__ void fetch_first_inputs(const Args& args, RowSpan rows, Ring<S, false> ring, int begin, int end) {
  const int stages = min(ring.stages, end - begin);
  ring.stage = uniform_warp();
  wait_for_earlier_kernels();
#pragma unroll 1
  for (; ring.stage < stages; ring.stage += S::kWarps) {
    if (lane() == 0) ring.fetch_inputs(&args.in, begin + ring.stage, rows.first);
  }
}

// Each block of a cluster runs the epilogue for an equal share of the consumer threads. Returns the consumer
// that this thread stands in for.
__device__ int consumer_to_finish(int blocks) {
  const int share = kConsumers / blocks;
  return static_cast<int>(blockIdx.x * share + (threadIdx.x & (share - 1)));
}

// The split-K reduction and the epilogue. Each block receives its share of all blocks' sums in its inbox,
// as [sender][eight rows][consumer of the share].
template <class S>
__device__ void finish_in_cluster(const Args& args, const Writer<S>& writer, const typename S::Sums& sums,
                                  void* memory, Barrier arrived) {
  using Own = Quad<typename S::Sum>;
  constexpr int kEights = S::kRows / 8;
  const Own* inbox = static_cast<Own*>(memory);
  const int thread = static_cast<int>(threadIdx.x);
  const int share_bits = __ffs(kConsumers) - __ffs(args.segments);
  const int share = 1 << share_bits;
  const int quads = kEights * share;
  if (args.inbox == 0) cluster_sync();
#pragma unroll
  for (int eight = 0; eight < kEights; ++eight) {
    const Own* to = inbox + blockIdx.x * quads + eight * share + (thread & (share - 1));
    send_to_block(thread >> share_bits, shared_address(to), __builtin_bit_cast(float4, Own::of(sums, eight)),
                  arrived);
  }
  const auto total_of = [&](int quad) {
    Own total{};
#pragma unroll
    for (int sender = 0; sender < kMaxSegments; ++sender) {
      const Own part = sender < args.segments ? inbox[sender * quads + quad] : Own{};
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
    }
    return total;
  };
  // A LoRA's operands are fetched while the sums are on their way.
  constexpr bool kWaitsLate = S::kLora != Lora::kNone;
  if (!kWaitsLate || thread >= quads) arrived.wait(0);
  for (int quad = thread; quad < quads; quad += kConsumers) {
    writer.write(quad >> share_bits, [&] {
      if (kWaitsLate) arrived.wait(0);
      return total_of(quad);
    });
  }
}

// A cluster computes A x for 8 * kShrinkEights rows. Too many such clusters would delay the matmul's own.
template <class S>
constexpr int kShrinkEights = S::kRows >= 64 ? 2 : 1;

// Computes one tile of A x for the rows that the blocks with this blockIdx.y multiply.
template <class S>
__device__ void shrink_beside(const Args& args, void* memory) {
  constexpr int kEights = kShrinkEights<S>;
  constexpr int kRowTiles = S::kRows / 8 / kEights;
  const Product& product = args.product;
  const RowSpan rows{0, static_cast<int>(blockIdx.y * S::kRows + blockIdx.z % kRowTiles * kEights * 8),
                     product.tiles.rows};
  if (rows.first >= rows.end) return;
  shrink_tile<kEights, S::kWarps, kShrinkChunks / kEights>(
      product.shrink, rows, static_cast<int>(blockIdx.z / kRowTiles) * kShrinkRanks,
      *static_cast<ShrinkRoom<kEights>*>(memory));
}

template <class S>
__device__ RowSpan find_rows(const RowTiles& tiles) {
  if (tiles.groups.are_fresh) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
  }
  const auto tile = static_cast<int>(blockIdx.y);
  // One pass of the search covers 128 groups, or 256 experts and a shared one.
  return tiles.group_count <= 4 * kWarp ? tiles.find<4>(tile, S::kRows) : tiles.find<9>(tile, S::kRows);
}

// The blocks that a multiprocessor's registers must hold. With 8 rows, the fourth block's share is for the
// short kernels between the matmuls.
template <class S>
constexpr int resident_blocks() {
  if (S::kRows == 8 && S::kLora == Lora::kNone && S::kFormat != Format::kLowBits) return 4;
  return S::kRows <= (S::kHasCodes ? 32 : S::kFormat == Format::kFp8 ? 16 : 64) ? 3 : 2;
}

template <class S>
__global__ void __launch_bounds__(kSpreadThreads<S>, resident_blocks<S>())
    spread_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const Product& product = args.product;
  Ring<S, false> ring{shared_address(memory), args.stages, product.weights.codes};
  const Barrier sums_arrived{ring.barriers() + kBarrierBytes};
  const Barrier started{sums_arrived.address + 8};
  auto* row_scales = reinterpret_cast<float*>(memory + (sums_arrived.address - ring.base) + 16);
  auto& norm = *reinterpret_cast<OwnNorm<S>*>(row_scales);
  const bool has_norm = OwnNorm<S>::kIsPossible && product.has_norm();
  const bool in_cluster = S::kWarps == kTileWarps && args.segments > 1;
  if (!args.holds_next && !product.tiles.groups.are_fresh) let_next_kernel_start();
  if constexpr (S::kLora != Lora::kNone) {
    if (blockIdx.z < args.shrink_tiles) return shrink_beside<S>(args, memory);
  }
  if (threadIdx.x == 0) {
    ring.set_up();
    sums_arrived.init(1);
    started.init(1);
    if (has_norm) norm.arrived().init(1);
    if (in_cluster) sums_arrived.arrive_expecting(kInboxBytes<S>);
    publish_barriers();
    prefetch_map(&args.in);
  }
  load_grid<S::kFormat>(ring.codes);
  __syncthreads();
  RoutedRows routed{};
  RowSpan rows{};
  if constexpr (S::kRoutes) {
    routed = reinterpret_cast<OwnRoute<S>*>(row_scales)->run(args.routing);
    if (routed.takers == 0) return;
    rows = {routed.expert, 0, product.in.rows};
  } else {
    rows = find_rows<S>(product.tiles);
  }
  if (rows.first == rows.end) return wait_for_earlier_kernels();

  const int begin = args.segment_start(static_cast<int>(blockIdx.x));
  const int end = args.segment_start(static_cast<int>(blockIdx.x) + 1);
  // Remote writes need the peer's barriers to be initialised. If the inbox overlays the ring, they must also
  // wait for the peer's last tile.
  const bool syncs_early = in_cluster && (args.inbox > 0 || has_norm);
  if (syncs_early) cluster_arrive();
  if (uniform_warp() == S::kWarps) {
    if (threadIdx.x == S::kWarps * kWarp) produce(args, rows, ring, begin, end, started);
    __syncwarp();
    if (syncs_early) cluster_wait();
    if (in_cluster && args.inbox == 0) cluster_sync();
    return;
  }

  const StripPart<S> part(args);
  const auto make_writer = [&] {
    return Writer<S>(product, rows, part.strip,
                     part.index * S::kWarps * kWarp + consumer_to_finish(args.segments),
                     product.factors(rows.group, part.strip, row_scales));
  };
  Writer<S> writer = make_writer();
  if constexpr (S::kRoutes) writer.keep_rows(routed.takers, routed.first_place);
  if (syncs_early) cluster_wait();
  const auto announce_start = [&] {
    if (threadIdx.x == 0) started.arrive();
    if (args.holds_next) let_next_kernel_start();
  };
  if (has_norm) {
    if constexpr (OwnNorm<S>::kIsPossible) norm.run(args, rows, ring, begin, end, announce_start);
  } else {
    fetch_first_inputs(args, rows, ring, begin, end);
    announce_start();
  }
  if constexpr (S::kLora != Lora::kNone) {
    const bool clears =
        args.to_clear != nullptr && blockIdx.x + blockIdx.y == 0 && blockIdx.z == args.shrink_tiles;
    for (unsigned i = threadIdx.x; clears && i < ShrunkInputs::kPolledValues / 8; i += S::kWarps * kWarp)
      reinterpret_cast<uint4*>(args.to_clear)[i] = {kNotYet, kNotYet, kNotYet, kNotYet};
  }
  if constexpr (S::kHasScales) {
    if (threadIdx.x < min(S::kRows, rows.end - rows.first))
      row_scales[threadIdx.x] = product.row_scales[rows.first + threadIdx.x];
    sync_consumers();
  }
  typename S::Sums sums = {};
  sum_segment(ring, end - begin, sums, [](bool) {});
  // Rebuilding the writer here frees its registers during the loop.
  if constexpr (S::kIsWidened && S::kRows >= (S::kHasCodes ? 32 : 64)) writer = make_writer();
  in_cluster ? finish_in_cluster(args, writer, sums, memory + args.inbox, sums_arrived)
             : writer.write_all(sums);
}

// Decides which kernel computes a LoRA's A x: the matmul's own, if A x fits a buffer that is known to be
// clear, else a separate one.
void plan_shrink(Stream& stream, Args& args, int row_tiles) {
  Product& product = args.product;
  const int rank = product.shrink.lora.rank;
  if (product.tiles.group_count > 1 || product.tiles.rows * rank > ShrunkInputs::kPolledValues)
    return shrink_first(stream, product);
  const int cleared = stream.cleared_lora_buffer;
  if (cleared < 0) {
    shrink_first(stream, product);
  } else {
    product.shrink.out = product.polled + cleared * ShrunkInputs::kPolledValues;
    args.shrink_tiles = row_tiles * (rank / kShrinkRanks);
  }
  stream.cleared_lora_buffer = cleared == 0 ? 1 : 0;
  args.to_clear = product.polled + stream.cleared_lora_buffer * ShrunkInputs::kPolledValues;
}

template <Format F, int Rows, int Warps = kTileWarps, Lora Adapter = Lora::kNone, bool Routes = false>
void launch_spread(Stream& stream, Args args) {
  using S = Shape<F, Rows, Warps, Adapter, Routes>;
  const Product& product = args.product;
  if constexpr (F == Format::kFloat4 && Rows <= 16 && Warps == kTileWarps) {
    if (args.segments == 1) return launch_spread<F, Rows, Warps / 2, Adapter, Routes>(stream, args);
  }
  if constexpr (is_lossless(F) && Rows <= 64 && Warps == kTileWarps && !Routes) {
    // Between one and two whole strips per multiprocessor would load them unevenly.
    const bool are_few =
        product.strips > stream.multiprocessors() && product.strips < 2 * stream.multiprocessors();
    if (args.segments == 1 && product.tiles.group_count == 1 && are_few)
      return launch_spread<F, Rows, Warps / 2, Adapter>(stream, args);
  }
  if constexpr (Adapter != Lora::kNone) {
    plan_shrink(stream, args, Rows / 8 / kShrinkEights<S>);
  } else if constexpr (!Routes) {
    if (product.shrink.lora.rank > 0) return launch_spread<F, Rows, Warps, Lora::kPolled>(stream, args);
  }
  const int tiles = Routes ? args.routing.choices() : product.tiles.max_count(Rows);
  const dim3 grid(args.segments, tiles, product.strips * kTileWarps / Warps);
  const int bytes = plan_spread<S>(stream, args, grid);
  args.in = describe_rows(product, Rows);
  stream.launch<spread_kernel<S>>(
      {.grid = dim3(grid.x, grid.y + (Routes ? 1 : 0), args.shrink_tiles + grid.z),
       .threads = kSpreadThreads<S>,
       .shared_bytes = greater<int>(bytes, sizeof(ShrinkRoom<kShrinkEights<S>>)),
       .cluster = args.segments},
      args);
}

}  // namespace

void multiply_spread(Stream& stream, Args args) {
  int rows = args.product.usual_rows();
  // A small weight is latency-bound, and more blocks of fewer rows lower the latency.
  for (const int fewer : {64, 32}) {
    if (args.segments * args.product.strips * args.product.tiles.max_count(fewer) <= stream.multiprocessors())
      rows = lesser(rows, fewer);
  }
  with_format(args.product.weights, [&]<Format F> {
    if constexpr (!Shape<F, 8>::kHasScales) {
      if (args.routing.starts != nullptr)
        return launch_spread<F, 8, kTileWarps, Lora::kNone, true>(stream, args);
    }
    if (rows <= 8) return launch_spread<F, 8>(stream, args);
    if (rows <= 16) return launch_spread<F, 16>(stream, args);
    if (rows <= 32) return launch_spread<F, 32>(stream, args);
    constexpr bool kHasRegisters = !has_codes(F) && F != Format::kFp8;  // for more rows
    rows <= 64 ? launch_spread<F, 64>(stream, args)
               : launch_spread<F, kHasRegisters ? 128 : 64>(stream, args);
  });
}

}  // namespace forerun::cuda::tiled
