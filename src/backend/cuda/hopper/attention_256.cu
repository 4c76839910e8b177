// GQA over the far keys of long runs, for heads of 256. As in attention_wide.cu, one producer warpgroup
// fetches keys for two consumers. But a segment's weighted values fill most of a consumer's registers, so the
// queries stay in shared memory, and earlier segments are folded in global memory.
#include "backend/cuda/far_lines.cuh"

namespace forerun::cuda {
namespace far {
namespace {

// Only two KV tiles fit beside the queries. So a tile's keys (half 0) and values (half 1) have barriers of
// their own, and the next keys can arrive while the consumers still read the values.
struct TwoTiles {
  using Tile = KvTile<kHopperTiledHeadDim>;
  using TileFeed = Feed<kHopperTiledHeadDim, 2, false>;
  static constexpr int kBarriersAt = TileFeed::kBytes + 2 * Tile::Half::kBytes;
  static constexpr int kBytes = kBarriersAt + 8 * 8;

  std::uint32_t base;

  __device__ Tile tile(unsigned step) const { return {base + step % 2 * Tile::kBytes}; }
  __device__ Tile::Half queries(int consumer) const {
    return {base + TileFeed::kBytes + consumer * Tile::Half::kBytes};
  }
  __device__ Barrier full(unsigned step, int half) const {
    return {base + kBarriersAt + (step % 2 * 2 + half) * 16};
  }
  __device__ Barrier empty(unsigned step, int half) const { return {full(step, half).address + 8}; }

  __device__ void read(unsigned step, int half, auto use) const {
    full(step, half).wait(static_cast<int>(step / 2 % 2));
    fence_async_proxy();
    use(tile(step));
    if (threadIdx.x % kWarp == 0) empty(step, half).arrive();
  }
};

using Partial256 = Partial<kHopperTiledHeadDim>;

// Each warp copies the queries of its 16 lines, and then waits for the other warps of its consumer.
__device__ void fetch_queries(const AttentionArgs& args, const Line (&lines)[2], TwoTiles::Tile::Half to,
                              int warp) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = __shfl_sync(kWholeWarp, lines[i / 8].row, i % 8 * 4);
    const int head = __shfl_sync(kWholeWarp, lines[i / 8].head, i % 8 * 4);
    copy_async(to.at(warp % 4 * 16 + i, lane),
               args.queries.row<Bf16>(max(row, 0)) + head * kHopperTiledHeadDim + lane * 8, row >= 0);
  }
  commit_copies();
  await_copies<0>();
  fence_async_proxy();
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warp / 4), "n"(kThreads) : "memory");
}

__device__ void score_from_shared(TwoTiles::Tile::Half queries, TwoTiles::Tile::Half keys,
                                  Partial256::Scores& scores) {
  auto& sums = reinterpret_cast<float (&)[kTileKeys / 2]>(scores);
  const std::uint64_t a = describe_operand(queries.base);
  const std::uint64_t b = describe_operand(keys.base);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kHopperTiledHeadDim / 16; ++step) {
    const int offset = static_cast<int>(TwoTiles::Tile::Half{}.at(0, 2 * step) / 16);
    wgmma(OfBf16{}, sums, a + offset, b + offset, step > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
}

// Folds `segment` into each line's partial result 0, whose softmax is `folded`. A thread reads only what it
// wrote.
__device__ void fold_in_memory(const AttentionArgs& args, const Line (&lines)[2], const Partial256& segment,
                               Softmax (&folded)[2], bool is_first) {
  constexpr int kAtOnce = 16;  // loads in flight, in the registers that the scores have left
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const Fold fold(folded[which], segment.softmax[which]);
    if (lines[which].row < 0) continue;
    const std::int64_t part = args.part(lines[which].row, lines[which].head, 0);
    if (threadIdx.x % 4 == 0) args.softmaxes[part] = folded[which];
    auto* pairs = reinterpret_cast<float2*>(args.values + part * kHopperTiledHeadDim) + threadIdx.x % 4;
#pragma unroll
    for (int first = 0; first < kHopperTiledHeadDim / 8; first += kAtOnce) {
      float2 old[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) old[i] = is_first ? float2{} : pairs[(first + i) * 4];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* next = segment.values[first + i] + 2 * which;
        pairs[(first + i) * 4] = {fold(old[i].x, next[0]), fold(old[i].y, next[1])};
      }
    }
  }
}

// The grid is (row tile, KV head, worker).
template <bool Spread>
__global__ void __launch_bounds__(3 * kThreads, 1)
    far_256_kernel(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  let_next_kernel_start();
  const RowTile<kWideLines> rows(args, blockIdx.x, blockIdx.y);
  Walk walk = rows.walk(args);
  if (!walk.goes_on()) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_earlier_kernels();
    return;
  }
  const TwoTiles tiles{shared_address(memory)};
  if (threadIdx.x < 4) {
    tiles.full(threadIdx.x / 2, static_cast<int>(threadIdx.x % 2)).init(kThreads);
    tiles.empty(threadIdx.x / 2, static_cast<int>(threadIdx.x % 2)).init(kWideLines / 16);
  }
  __syncthreads();

  if (const int warp = uniform_warp() - kThreads / kWarp; warp < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    TwoTiles::TileFeed feed(memory, args.cache, rows.kv_head, args.batch.blocks[rows.run.slot], walk);
    if (walk.end > rows.run.cached) wait_for_earlier_kernels();  // else earlier rounds wrote all these keys
    for (unsigned step = 0; feed.has_more(); ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        tiles.empty(step, half).wait(static_cast<int>(step / 2 % 2 ^ 1));
        feed.fetch_half(step, half);
        tiles.full(step, half).arrive_after_copies();
      }
    }
    await_copies<0>();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int own_line = warp * 16 + static_cast<int>(threadIdx.x % kWarp / 4);
    const Line lines[] = {rows.line(args, own_line), rows.line(args, own_line + 8)};
    const int count = rows.rows * args.cache.heads.group() - warp * 16;
    const auto queries = tiles.queries(warp / 4);
    wait_for_earlier_kernels();
    fetch_queries(args, lines, queries, warp);
    Partial256 segment;
    Softmax folded[2];
    bool is_first = true;
    for (unsigned step = 0; walk.goes_on(); ++step, walk.advance()) {
      Partial256::Scores scores = {};
      tiles.read(step, 0, [&](TwoTiles::Tile tile) { score_from_shared(queries, tile.keys(), scores); });
      segment.weigh_tile(scores, lines, count, walk.key, args.scale);
      tiles.read(step, 1, [&](TwoTiles::Tile tile) { segment.add_values(scores, tile); });
      if (!walk.ends_segment()) continue;
      segment.end_segment();
      Spread ? segment.store(args, lines, walk.segment)
             : fold_in_memory(args, lines, segment, folded, is_first);
      is_first = false;
      segment = {};
    }
  }
}

}  // namespace
}  // namespace far

void attend_far_256(Stream& stream, const AttentionArgs& args, int workers) {
  const Launch shape{.grid = dim3(row_tiles(args, kWideLines), args.cache.heads.kv, workers),
                     .threads = 3 * far::kThreads,
                     .shared_bytes = far::TwoTiles::kBytes};
  args.spread ? stream.launch<far::far_256_kernel<true>>(shape, args)
              : stream.launch<far::far_256_kernel<false>>(shape, args);
}

}  // namespace forerun::cuda
