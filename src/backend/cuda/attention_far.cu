// The far keys of short runs. A block's four warps fetch their own keys.
#include "backend/cuda/far_lines.cuh"

namespace forerun::cuda {
namespace far {
namespace {

// Spread blocks leave room for the next matmul's.
template <bool Spread>
constexpr int kStages = Spread ? 2 : 3;

// The grid is (row tile, KV head, worker).
template <int Width, bool Spread, bool InBytes>
__global__ void __launch_bounds__(kThreads, 2) far_kernel(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  let_next_kernel_start();
  const RowTile<kTileLines> rows(args);
  const Walk walk = rows.walk(args);
  if (!walk.goes_on()) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_earlier_kernels();
    return;
  }
  Feed<Width, kStages<Spread>, InBytes> feed(memory, args.cache, args.batch.blocks[rows.run.slot], walk);
  if (walk.end > rows.run.cached) wait_for_earlier_kernels();  // else earlier rounds wrote all these keys
  for (int step = 0; step < kStages<Spread>; ++step) feed.fetch(step);
  attend_lines<Width, Spread>(args, rows, static_cast<int>(threadIdx.x / kWarp) * 16, walk,
                              [&](int step, int key, auto use) { use(feed.take(step, key)); });
}

template <int Width, bool Spread, bool InBytes>
void launch_far(Stream& stream, const AttentionArgs& args, int workers) {
  stream.launch<far_kernel<Width, Spread, InBytes>>(
      {.grid = dim3(row_tiles(args, kTileLines), args.cache.heads.kv, workers),
       .threads = kThreads,
       .shared_bytes = Feed<Width, kStages<Spread>, InBytes>::kBytes},
      args);
}

}  // namespace
}  // namespace far

void attend_far(Stream& stream, const AttentionArgs& args, int workers) {
  with_cache_shape(args.cache.heads, [&]<int Width, bool InBytes> {
    args.spread ? far::launch_far<Width, true, InBytes>(stream, args, workers)
                : far::launch_far<Width, false, InBytes>(stream, args, workers);
  });
}

}  // namespace forerun::cuda
