// MoE routing and combine. For a few rows, top-k, sort and permute are fused in one kernel, since each alone
// would take longer to launch than to run. A block copies one row, and runs the router on all rows itself to
// learn where that row goes. More rows take two kernels: one chooses and counts, and one copies.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"

namespace forerun::cuda {
namespace {

constexpr int kRouteWarps = 8;
constexpr int kRouteThreads = kRouteWarps * kWarp;
constexpr int kMaxRows = 32;  // a row is one bit of RouteTables::takers
constexpr int kMaxExperts = 512;
constexpr int kMaxTopK = 16;
static_assert(kMaxExperts < Stream::kCounters);

struct RouteTables {
  Row rows[kMaxRows];
  float bias[kMaxExperts];
  float scores[kRouteWarps][kMaxExperts];
  std::uint32_t sort_keys[kRouteWarps][kMaxExperts];
  ExpertChoice choices[kMaxRows * kMaxTopK];
  // For each expert, a bit for each row that chose it. With many rows, it is their count.
  std::uint32_t takers[kMaxExperts];
  int starts[kMaxExperts + 1];
};

// Runs RouterTopKOp for one row in one warp, on copies in shared memory. `first` is the row of
// shared.rows[0]. Returns the lane's expert, or -1.
template <int Experts>
__device__ int choose(const RouterTopKOp& op, int first, int row, RouteTables& shared) {
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  Routing routing = op.routing;
  if (Experts > 0) routing.experts = Experts;
  const RouterTopKOp near{routing,
                          op.bias != nullptr ? shared.bias : nullptr,
                          {shared.rows, kMaxRows},
                          {.data = shared.scores[warp]},
                          {shared.choices, op.choices.width},
                          {shared.sort_keys[warp]}};
  WarpTeam team;
#pragma unroll 4
  for (int i = team.rank(); i < routing.experts; i += kWarp)
    shared.scores[warp][i] = __ldcg(op.logits.row<float>(first + row) + i);
  near(team, row);
  team.sync();
  return team.rank() < near.choices.width ? near.choices[row][team.rank()].expert : -1;
}

// Computes each expert's first row from count(expert), in one warp. Returns the number of experts that have
// rows.
__device__ int find_starts(int experts, RouteTables& shared, auto count) {
  WarpTeam team;
  const ThreadRange range(team, experts);
  int own = 0;
  int busy = 0;
  for (int expert = range.first; expert < range.end; ++expert) {
    own += count(expert);
    busy += count(expert) != 0 ? 1 : 0;
  }
  int start = warp_sum_through(own) - own;
  for (int expert = range.first; expert < range.end; start += count(expert++)) shared.starts[expert] = start;
  if (team.rank() == kWarp - 1) shared.starts[experts] = start;
  return __reduce_add_sync(kWholeWarp, busy);
}

// Copies the block's row to the places of its choices. `unit` is the thread's first RowUnit, loaded earlier.
__device__ void scatter_row(const MoeRouteOp& op, const ExpertChoice* choices, RowUnit unit) {
  const int units = RowUnit::count_in(op.permute.in);
  const RowUnit* input = RowUnit::of(op.permute.in, static_cast<int>(blockIdx.x));
  for (int i = static_cast<int>(threadIdx.x); i < units && choices[0].expert >= 0; i += kRouteThreads) {
    const RowUnit next = input[min(i + kRouteThreads, units - 1)];
    for (int k = 0; k < op.router.choices.width; ++k) RowUnit::of(op.permute.out, choices[k].place)[i] = unit;
    unit = next;
  }
}

// `Experts` is the number of experts, so that their loops unroll, or 0 for any number.
template <int Experts>
__global__ void __launch_bounds__(kRouteThreads) moe_route_kernel(const __grid_constant__ MoeRouteOp op) {
  __shared__ RouteTables shared;
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  const int row = static_cast<int>(blockIdx.x);
  const int experts = Experts > 0 ? Experts : op.router.routing.experts;
  const int top_k = op.router.routing.top_k;
  if (thread < op.router.rows.size) shared.rows[thread] = op.router.rows[thread];
  for (int i = thread; i < experts; i += kRouteThreads) {
    shared.takers[i] = 0;
    if (op.router.bias != nullptr) shared.bias[i] = op.router.bias[i];
  }
  __syncthreads();
  const RowUnit* input = RowUnit::of(op.permute.in, row);
  wait_for_earlier_kernels();
  const RowUnit unit = input[min(thread, RowUnit::count_in(op.permute.in) - 1)];
  for (int each = thread / kWarp; each < op.router.rows.size; each += kRouteWarps) {
    const int expert = choose<Experts>(op.router, 0, each, shared);
    if (expert >= 0) atomicOr(&shared.takers[expert], 1U << each);
  }
  __syncthreads();
  if (thread < kWarp) {
    const int busy = find_starts(experts, shared, [&](int expert) { return __popc(shared.takers[expert]); });
    if (row == 0 && thread == 0) atomicAdd(op.sort.touched.data, busy);
  }
  __syncthreads();
  for (int i = thread; i <= experts && row == 0; i += kRouteThreads) op.sort.starts[i] = shared.starts[i];

  ExpertChoice* own = shared.choices + row * top_k;
  if (thread < top_k) {
    ExpertChoice& choice = own[thread];
    if (choice.expert >= 0)
      choice.place = shared.starts[choice.expert] + __popc(shared.takers[choice.expert] & ((1U << row) - 1));
    op.router.choices[row][thread] = choice;
  }
  __syncthreads();
  scatter_row(op, own, unit);
}

struct CountArgs {
  MoeRouteOp op;
  unsigned* counts;  // rows per expert; counts[kMaxExperts] counts the finished blocks
};

// A warp chooses for one row, and takes the next places among its experts' rows. The last block to end turns
// the counts into starts.
template <int Experts>
__global__ void __launch_bounds__(kRouteThreads) moe_count_kernel(const __grid_constant__ CountArgs args) {
  __shared__ RouteTables shared;
  let_next_kernel_start();
  const RouterTopKOp& router = args.op.router;
  const int thread = static_cast<int>(threadIdx.x);
  const int first = static_cast<int>(blockIdx.x) * kRouteWarps;
  const int experts = Experts > 0 ? Experts : router.routing.experts;
  if (thread < kRouteWarps && first + thread < router.rows.size)
    shared.rows[thread] = router.rows[first + thread];
  for (int i = thread; i < experts && router.bias != nullptr; i += kRouteThreads)
    shared.bias[i] = router.bias[i];
  __syncthreads();
  wait_for_earlier_kernels();
  if (const int row = thread / kWarp; first + row < router.rows.size) {
    const int expert = choose<Experts>(router, first, row, shared);
    if (const int k = thread % kWarp; k < router.choices.width) {
      router.choices[first + row][k] = {
          expert, expert >= 0 ? shared.choices[row * router.choices.width + k].weight : 0,
          expert >= 0 ? static_cast<int>(atomicAdd(args.counts + expert, 1)) : 0};
    }
  }
  __threadfence();
  __syncthreads();
  const bool is_last = thread == 0 && atomicInc(args.counts + kMaxExperts, gridDim.x - 1) == gridDim.x - 1;
  if (__syncthreads_or(is_last ? 1 : 0) == 0) return;
  for (int i = thread; i < experts; i += kRouteThreads) shared.takers[i] = atomicExch(args.counts + i, 0);
  __syncthreads();
  if (thread < kWarp) {
    const int busy =
        find_starts(experts, shared, [&](int expert) { return static_cast<int>(shared.takers[expert]); });
    if (thread == 0) atomicAdd(args.op.sort.touched.data, busy);
  }
  __syncthreads();
  for (int i = thread; i <= experts; i += kRouteThreads) args.op.sort.starts[i] = shared.starts[i];
}

// A block adds the starts to one row's places, and copies the row there.
__global__ void __launch_bounds__(kRouteThreads) moe_scatter_kernel(const __grid_constant__ MoeRouteOp op) {
  __shared__ ExpertChoice choices[kMaxTopK];
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  const int row = static_cast<int>(blockIdx.x);
  wait_for_earlier_kernels();
  const RowUnit unit = RowUnit::of(op.permute.in, row)[min(thread, RowUnit::count_in(op.permute.in) - 1)];
  if (thread < op.router.choices.width) {
    ExpertChoice choice = op.router.choices[row][thread];
    if (choice.expert >= 0) choice.place += op.sort.starts[choice.expert];
    op.router.choices[row][thread] = choices[thread] = choice;
  }
  __syncthreads();
  scatter_row(op, choices, unit);
}

// In both combine kernels, reading the choices before the wait is safe: the experts' first matmul lets no
// later kernel start until they are written.

// The combine for many rows: a block for each row, and four columns for each thread.
__global__ void __launch_bounds__(kRouteThreads)
    moe_combine_rows_kernel(const __grid_constant__ MoeCombineOp op) {
  constexpr int kAtOnce = 8;  // loads in flight
  __shared__ ExpertChoice choices[kMaxTopK];
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  const int row = static_cast<int>(blockIdx.x);
  if (thread < kMaxTopK)
    choices[thread] = thread < op.choices.width ? op.choices[row][thread] : ExpertChoice{-1};
  __syncthreads();
  wait_for_earlier_kernels();
  for (int quad = thread; quad < op.out.cols / 4; quad += kRouteThreads) {
    float4* target = reinterpret_cast<float4*>(op.out.row<float>(row)) + quad;
    float4 sum = op.adds ? *target : float4{};
    for (int first = 0; first < op.choices.width; first += kAtOnce) {
      float4 results[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const ExpertChoice choice = choices[first + i]; choice.expert >= 0)
          results[i] = __ldcs(reinterpret_cast<const float4*>(op.results.row<float>(choice.place)) + quad);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = choices[first + i].weight;
        if (choices[first + i].expert < 0) continue;
        sum = {sum.x + weight * results[i].x, sum.y + weight * results[i].y, sum.z + weight * results[i].z,
               sum.w + weight * results[i].w};
      }
    }
    *target = sum;
  }
}

// The combine for few rows: a block for each Piece.
__global__ void __launch_bounds__(Piece::kCols) moe_combine_kernel(const __grid_constant__ MoeCombineOp op) {
  __shared__ ExpertChoice choices[kMaxTopK];
  let_next_kernel_start();
  const Piece piece(op.out, static_cast<int>(blockIdx.x));
  if (threadIdx.x < op.choices.width)
    choices[threadIdx.x] = op.choices[piece.row][static_cast<int>(threadIdx.x)];
  __syncthreads();
  const int col = piece.first + static_cast<int>(threadIdx.x);
  const float* sources[kMaxTopK];
#pragma unroll
  for (int i = 0; i < kMaxTopK; ++i) {
    const bool counts = i < op.choices.width && choices[i].expert >= 0;
    sources[i] = counts ? op.results.row<float>(choices[i].place) + col : nullptr;
  }
  float* target = op.out.row<float>(piece.row) + col;
  wait_for_earlier_kernels();
  if (col >= piece.end) return;
  float sum = op.adds ? *target : 0;
  float results[kMaxTopK];
#pragma unroll
  for (int i = 0; i < kMaxTopK; ++i) results[i] = sources[i] != nullptr ? *sources[i] : 0;
#pragma unroll
  for (int i = 0; i < kMaxTopK; ++i) {
    if (sources[i] != nullptr) sum += choices[i].weight * results[i];
  }
  *target = sum;
}

}  // namespace

void run(Stream& stream, const MoeCombineOp& op) {
  if (op.choices.width > kMaxTopK) return launch_portable(stream, op);
  if (op.out.rows >= stream.multiprocessors() && op.out.cols % 4 == 0)
    return stream.launch<moe_combine_rows_kernel>({dim3(op.out.rows), kRouteThreads}, op);
  stream.launch<moe_combine_kernel>({dim3(Piece::count(op.out)), Piece::kCols}, op);
}

void run(Stream& stream, const MoeRouteOp& op) {
  const Routing& routing = op.router.routing;
  if (stream.counters() == nullptr || routing.experts > kMaxExperts || routing.top_k > kMaxTopK) {
    launch_portable(stream, op.router);
    launch_portable(stream, op.sort);
    return launch_portable(stream, op.permute);
  }
  const int rows = op.router.rows.size;
  const auto launch = [&]<int Experts> {
    if (rows <= kMaxRows) return stream.launch<moe_route_kernel<Experts>>({dim3(rows), kRouteThreads}, op);
    stream.launch<moe_count_kernel<Experts>>({dim3(ceil_div(rows, kRouteWarps)), kRouteThreads},
                                             CountArgs{op, stream.counters()});
    stream.launch<moe_scatter_kernel>({dim3(rows), kRouteThreads}, op);
  };
  routing.experts == 32    ? launch.operator()<32>()
  : routing.experts == 128 ? launch.operator()<128>()
  : routing.experts == 256 ? launch.operator()<256>()
                           : launch.operator()<0>();
}

}  // namespace forerun::cuda
