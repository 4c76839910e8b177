// GQA over the far keys of long runs, as in prefill, where narrow tiles would be bound by the L2 cache. One
// producer warpgroup fetches keys for two consumers.
#include "backend/cuda/far_lines.cuh"

namespace forerun::cuda {
namespace far {
namespace {

constexpr int kWideStages = 4;

template <int Width>
using WideFeed = Feed<Width, kWideStages, false>;

// The grid is (row tile, KV head, worker).
template <int Width, bool Spread>
__global__ void __launch_bounds__(3 * kThreads, 1)
    wide_far_kernel(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  let_next_kernel_start();
  const RowTile<kWideLines> rows(args, blockIdx.x, blockIdx.y);
  const Walk walk = rows.walk(args);
  if (!walk.goes_on()) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_earlier_kernels();
    return;
  }
  const std::uint32_t base = shared_address(memory);
  const auto full = [base](unsigned step) {
    return Barrier{base + WideFeed<Width>::kBytes + step % kWideStages * 16};
  };
  const auto empty = [&](unsigned step) { return Barrier{full(step).address + 8}; };
  if (threadIdx.x < kWideStages) {
    full(threadIdx.x).init(kThreads);
    empty(threadIdx.x).init(kWideLines / 16);
  }
  __syncthreads();

  if (const int warp = uniform_warp() - kThreads / kWarp; warp < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    WideFeed<Width> feed(memory, args.cache, rows.kv_head, args.batch.blocks[rows.run.slot], walk);
    if (walk.end > rows.run.cached) wait_for_earlier_kernels();  // else earlier rounds wrote all these keys
    for (unsigned step = 0; feed.has_more(); ++step) {
      empty(step).wait(static_cast<int>(step / kWideStages % 2 ^ 1));
      feed.fetch(step, [](KvTile<Width>) {});
      full(step).arrive_after_copies();
    }
    await_copies<0>();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    WarpLines<Width> lines(args, rows, warp * 16);
    lines.template add_far<Spread>(walk, [&](unsigned step, int, auto use) {
      full(step).wait(static_cast<int>(step / kWideStages % 2));
      fence_async_proxy();
      use(KvTile<Width>{base + step % kWideStages * KvTile<Width>::kBytes});
      if (threadIdx.x % kWarp == 0) empty(step).arrive();
    });
    if (!Spread) lines.folded.store(args, lines.own, 0);
  }
}

template <int Width>
void launch_wide_far(Stream& stream, const AttentionArgs& args, int workers) {
  const Launch shape{.grid = dim3(row_tiles(args, kWideLines), args.cache.heads.kv, workers),
                     .threads = 3 * kThreads,
                     .shared_bytes = WideFeed<Width>::kBytes + 16 * kWideStages};
  args.spread ? stream.launch<wide_far_kernel<Width, true>>(shape, args)
              : stream.launch<wide_far_kernel<Width, false>>(shape, args);
}

}  // namespace
}  // namespace far

void attend_far_wide(Stream& stream, const AttentionArgs& args, int workers) {
  if (args.cache.heads.stride == kHopperTiledHeadDim) return attend_far_256(stream, args, workers);
  args.cache.heads.stride == 64 ? far::launch_wide_far<64>(stream, args, workers)
                                : far::launch_wide_far<128>(stream, args, workers);
}

}  // namespace forerun::cuda
