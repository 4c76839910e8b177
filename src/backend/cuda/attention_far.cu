// GQA over the far keys of short runs, as in decode. A block's four warps fetch their own keys. Each has 16
// lines, or they all share 16, and then each scores a quarter of the keys and sums a quarter of the value
// elements.
#include "backend/cuda/far_finish.cuh"

namespace forerun::cuda {
namespace far {
namespace {

// Split-KV blocks have fewer stages, to leave shared memory for the next matmul's blocks.
template <bool Spread>
constexpr int kStages = Spread ? 2 : 3;

// A warp's registers cannot hold 16 lines of a wider head.
template <int Width>
constexpr int kManyLines = Width > kMaxTiledHeadDim ? kFewLines : kTileLines;

template <int Lines>
__device__ int first_line_of_warp() {
  return Lines == kFewLines ? 0 : static_cast<int>(threadIdx.x / kWarp) * 16;
}

// Blocks that finish their rows let the next kernel start this many keys before their end. If its blocks came
// sooner, they would fill the multiprocessors unevenly.
constexpr int kLastKeys = 4 * kTileKeys;

// Attends to the near keys, and stores the result as the last part. The near blocks take the tile's rows in
// turn, so that a block's rows belong to different warps.
template <int Width, int Lines>
__device__ void store_near(const AttentionArgs& args, const RowTile<Lines>& rows, KvTile<Width> tile) {
  const auto first = static_cast<int>(blockIdx.z);
  const int step = args.near_blocks;
  if (first >= rows.rows) return;
  NearFeed near(args, rows.kv_head, rows.first_row + first, rows.rows - first, step);
  WarpLines<Width, Width * Lines / kTileLines> lines(args, rows, first_line_of_warp<Lines>());
  near.fetch(tile);
  commit_copies();
  const auto is_own = [&](const Line& line) { return (line.row - rows.first_row) % step == first; };
  const bool are_own[] = {is_own(lines.own[0]), is_own(lines.own[1])};
  await_copies<0>();
  __syncthreads();
  for (int row = first, key = 0; row < rows.rows; row += step, key += kNearKeys)
    add_near(lines, rows.first_row + row, tile, key);
  lines.folded.store(args, {are_own[0] ? lines.own[0] : Line{}, are_own[1] ? lines.own[1] : Line{}},
                     args.parts - 1);
}

// The grid is (row tile, KV head, near block or worker). With few lines, x has the heads too, so empty tiles
// come last.
template <int Width, bool Spread, bool InBytes, int Lines>
__global__ void __launch_bounds__(kThreads, 2) far_kernel(const __grid_constant__ AttentionArgs args) {
  constexpr bool kShares = Lines == kFewLines;
  constexpr bool kMayFinish = !Spread && !InBytes;
  extern __shared__ __align__(1024) unsigned char memory[];
  const bool finishes = kMayFinish && args.finishes;
  if (!finishes) let_next_kernel_start();
  const unsigned heads = args.cache.heads.kv;
  const RowTile<Lines> rows(args, kShares ? blockIdx.x / heads : blockIdx.x,
                            kShares ? blockIdx.x % heads : blockIdx.y);
  if constexpr (Spread && !InBytes) {
    if (blockIdx.z < args.near_blocks) {
      store_near(args, rows, KvTile<Width>{shared_address(memory)});
      if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_earlier_kernels();
      return;
    }
  }
  const Walk<> walk = rows.walk(args);
  const int near_rows = finishes ? max(rows.rows, 0) : 0;
  if (!walk.goes_on() && near_rows == 0) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_earlier_kernels();
    return;
  }
  Feed<Width, kStages<Spread>, InBytes, !kShares> feed(memory, args.cache, rows.kv_head,
                                                       args.batch.blocks[rows.run.slot], walk);
  if (walk.end > rows.run.cached) wait_for_earlier_kernels();  // else earlier rounds wrote all these keys
  NearFeed near(args, rows.kv_head, rows.first_row, near_rows);
  const auto fetch_near = [&](KvTile<Width> tile) {
    if constexpr (kMayFinish) near.fetch(tile);
  };
#pragma unroll 1
  for (int step = 0; step < kStages<Spread>; ++step) feed.fetch(step, fetch_near);
  WarpLines<Width, Width * Lines / kTileLines> lines(args, rows, first_line_of_warp<Lines>());
  [[maybe_unused]] int step = lines.template add_far<Spread>(
      walk,
      [&](int own, int key, auto use) {
        if (finishes && key + kLastKeys >= walk.end) let_next_kernel_start();
        const KvTile<Width> tile = feed.take(own, key, fetch_near);
        use(tile);
      },
      reinterpret_cast<ScoreBoard*>(memory + feed.kBytes));
  if (!Spread && near_rows == 0) return lines.folded.store(args, lines.own, 0);
  if constexpr (kMayFinish) {
    let_next_kernel_start();  // if there were no far keys
    for (int first = 0; first < near_rows; first += kNearRows) {
      const KvTile<Width> tile = feed.take(step++, 0, fetch_near);
      for (int i = 0; i < min(kNearRows, near_rows - first); ++i)
        add_near(lines, rows.first_row + first + i, tile, i * kNearKeys);
    }
    write_results(args, lines.own, lines.folded);
  }
}

template <int Width, bool Spread, bool InBytes, int Lines>
void launch_far(Stream& stream, const AttentionArgs& args) {
  constexpr int kBytes =
      Feed<Width, kStages<Spread>, InBytes>::kBytes + (Lines == kFewLines ? sizeof(ScoreBoard) : 0);
  static_assert(!Spread || InBytes || Width > kMaxTiledHeadDim || kBytes <= 99 * 1024,
                "near_blocks assumes these Lines");
  // Before Hopper, the deepest pipeline leaves no shared memory for the ScoreBoard.
  if (Lines == kFewLines && kBytes > stream.max_shared_bytes())
    return launch_far<Width, Spread, InBytes, kManyLines<Width>>(stream, args);
  const int tiles = row_tiles(args, Lines);
  const int heads = args.cache.heads.kv;
  const int workers = args.near_blocks + args.workers;
  stream.launch<far_kernel<Width, Spread, InBytes, Lines>>(
      {.grid = Lines == kFewLines ? dim3(tiles * heads, 1, workers) : dim3(tiles, heads, workers),
       .threads = kThreads,
       .shared_bytes = kBytes},
      args);
}

}  // namespace
}  // namespace far

void attend_far(Stream& stream, const AttentionArgs& args, int lines) {
  with_cache_shape(args.cache.heads, [&]<int Width, bool InBytes> {
    const auto launch = [&]<int Lines> {
      args.spread ? far::launch_far<Width, true, InBytes, Lines>(stream, args)
                  : far::launch_far<Width, false, InBytes, Lines>(stream, args);
    };
    lines == kFewLines ? launch.template operator()<kFewLines>()
                       : launch.template operator()<far::kManyLines<Width>>();
  });
}

}  // namespace forerun::cuda
