// MoE routing. For a few rows, top-k, sort and permute are fused in one kernel, since each alone
// would take longer to launch than to run. A block copies one row, and runs the router on all rows itself to
// learn where that row goes. More rows take two kernels: one chooses and counts, and one copies.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp_router.cuh"

namespace forerun::cuda {
namespace {

constexpr int kRouteWarps = 8;
constexpr int kRouteThreads = kRouteWarps * kWarp;
constexpr int kMaxRows = 32;      // of the fused kernel
constexpr int kMaxExperts = 513;  // with a shared one
static_assert(kMaxExperts < Stream::kCounters);

struct RouteTables {
  Row rows[kMaxRows];
  float bias[kMaxExperts];
  float scores[kRouteWarps][kMaxExperts];
  std::uint32_t sort_keys[kRouteWarps][kMaxExperts];
  ExpertChoice choices[kMaxRows * kMaxTopK];
  std::uint32_t takers[kMaxExperts];  // the number of rows that chose each expert
};

// The router for expert groups, which WarpRouter lacks. It runs the portable RouterTopKOp.
struct AnyRouter {
  const RouterTopKOp& op;
};
template <int Own>
using Router = std::conditional_t<Own == 0, AnyRouter, WarpRouter<Own>>;

// These two run RouterTopKOp for one row in one warp, and leave its choices in shared memory. `first` is the
// row of shared.rows[0]. They return the lane's expert, or -1.
template <int Own>
__device__ int choose(WarpRouter<Own>& router, int width, int first, int row, RouteTables& shared) {
  const int expert = router.choose(first + row, shared.rows[row]);
  const float weight = router.weight(first + row, expert);
  if (lane() < width) shared.choices[row * width + lane()] = {expert, weight};
  return expert;
}

__device__ int choose(AnyRouter router, int width, int first, int row, RouteTables& shared) {
  const RouterTopKOp& op = router.op;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const RouterTopKOp near{op.routing,
                          op.bias != nullptr ? shared.bias : nullptr,
                          {shared.rows, kMaxRows},
                          {.data = shared.scores[warp]},
                          {shared.choices, width},
                          {shared.sort_keys[warp]}};
  WarpTeam team;
#pragma unroll 4
  for (int i = team.rank(); i < op.logits.cols; i += kWarp)
    shared.scores[warp][i] = __ldcg(op.logits.row<float>(first + row) + i);
  near(team, row);
  team.sync();
  return team.rank() < near.choices.width ? near.choices[row][team.rank()].expert : -1;
}

// Computes each expert's first row from count(expert), in one warp. Returns the number of experts that have
// rows.
template <int Own>
__device__ int find_starts(int experts, int* starts, auto count) {
  constexpr int kOwn = Own > 0 ? Own + 1 : ceil_div(kMaxExperts + 0, kWarp + 0);
  int counts[kOwn];
  int own = 0;
  int busy = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    counts[i] = kOwn * lane() + i < experts ? count(kOwn * lane() + i) : 0;
    own += counts[i];
    busy += counts[i] != 0 ? 1 : 0;
  }
  int start = warp_sum_through(own) - own;
#pragma unroll
  for (int i = 0; i < kOwn; start += counts[i++]) {
    if (kOwn * lane() + i <= experts) starts[kOwn * lane() + i] = start;
  }
  return __reduce_add_sync(kWholeWarp, busy);
}

// One warp's copy of a row to places among the experts' inputs. It loads the row's start once, and early.
class RowCopy {
 public:
  __device__ RowCopy(const MoePermuteOp& op, int row)
      : out_(op.out), in_(RowUnit::of(op.in, row) + lane()), left_(RowUnit::count_in(op.in) - lane()) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) kept_[i] = i * kWarp < left_ ? in_[i * kWarp] : RowUnit{};
  }

  __device__ void to(int place) const {
    RowUnit* out = RowUnit::of(out_, place) + lane();
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (i * kWarp < left_) out[i * kWarp] = kept_[i];
    }
#pragma unroll 1
    for (int first = kKept * kWarp; first < left_; first += kKept * kWarp) {
      RowUnit more[kKept];
#pragma unroll
      for (int i = 0; i < kKept; ++i)
        more[i] = first + i * kWarp < left_ ? in_[first + i * kWarp] : RowUnit{};
#pragma unroll
      for (int i = 0; i < kKept; ++i) {
        if (first + i * kWarp < left_) out[first + i * kWarp] = more[i];
      }
    }
  }

 private:
  static constexpr int kKept = 8;

  Matrix out_;
  const RowUnit* in_;
  int left_;
  RowUnit kept_[kKept];
};

// `Own` is the number of experts that each lane of the WarpRouter scores, or 0 for AnyRouter.
template <int Own>
__global__ void __launch_bounds__(kRouteThreads + kWarp)
    moe_route_kernel(const __grid_constant__ MoeRouteOp op) {
  __shared__ RouteTables shared;
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = uniform_warp();
  const int row = static_cast<int>(blockIdx.x);
  const int rows = op.router.rows.size;
  const int experts = op.router.routing.all_experts();
  const int width = op.router.choices.width;
  if (thread < rows) shared.rows[thread] = op.router.rows[thread];
#pragma unroll 1
  for (int i = thread; i < experts; i += kRouteThreads + kWarp) {
    shared.takers[i] = 0;
    if (op.router.bias != nullptr && i < op.router.routing.experts) shared.bias[i] = op.router.bias[i];
  }
  Router<Own> chooser{op.router};
  __syncthreads();
  wait_for_earlier_kernels();
  RowCopy copy(op.permute, row);
#pragma unroll 1
  for (int each = warp; each < rows && warp < kRouteWarps; each += kRouteWarps) {
    const int expert = choose(chooser, width, 0, each, shared);
    if (expert >= 0) atomicAdd(&shared.takers[expert], 1);
  }
  __syncthreads();
  if (warp == kRouteWarps) {  // the last warp only finds the starts
    if (row > 0) return;
    const int busy = find_starts<Own>(experts, op.sort.starts.data,
                                      [&](int expert) { return static_cast<int>(shared.takers[expert]); });
    if (lane() == 0) atomicAdd(op.sort.touched.data, busy);
    return;
  }
#pragma unroll 1
  for (int own = row * width + warp; own < (row + 1) * width; own += kRouteWarps) {
    ExpertChoice choice = shared.choices[own];
    int before = 0;  // the choices that are sorted before it
#pragma unroll 1
    for (int i = lane(); i < rows * width; i += kWarp) {
      const int other = shared.choices[i].expert;
      before += other >= 0 && other < choice.expert + (i < own ? 1 : 0) ? 1 : 0;
    }
    choice.place = __reduce_add_sync(kWholeWarp, before);
    if (choice.expert >= 0) copy.to(choice.place);
    if (lane() == 0) op.router.choices.data[own] = choice;
  }
}

struct CountArgs {
  MoeRouteOp op;
  unsigned* counts;  // rows per expert; counts[kMaxExperts] counts the finished blocks
};

// A warp chooses for one row, and takes the next places among its experts' rows. The last block to end turns
// the counts into starts.
template <int Own>
__global__ void __launch_bounds__(kRouteThreads) moe_count_kernel(const __grid_constant__ CountArgs args) {
  __shared__ RouteTables shared;
  let_next_kernel_start();
  const RouterTopKOp& router = args.op.router;
  const int thread = static_cast<int>(threadIdx.x);
  const int first = static_cast<int>(blockIdx.x) * kRouteWarps;
  const int experts = router.routing.all_experts();
  if (thread < kRouteWarps && first + thread < router.rows.size)
    shared.rows[thread] = router.rows[first + thread];
  for (int i = thread; i < router.routing.experts && router.bias != nullptr; i += kRouteThreads)
    shared.bias[i] = router.bias[i];
  Router<Own> chooser{router};
  __syncthreads();
  wait_for_earlier_kernels();
  if (const int row = uniform_warp(); first + row < router.rows.size) {
    const int expert = choose(chooser, router.choices.width, first, row, shared);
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
    const int busy = find_starts<Own>(experts, args.op.sort.starts.data,
                                      [&](int expert) { return static_cast<int>(shared.takers[expert]); });
    if (thread == 0) atomicAdd(args.op.sort.touched.data, busy);
  }
}

// Copies the block's row to the places of its choices. `unit` is the thread's first RowUnit, loaded earlier.
__device__ void scatter_row(const MoeRouteOp& op, const ExpertChoice* choices, RowUnit unit) {
  const int units = RowUnit::count_in(op.permute.in);
  const RowUnit* input = RowUnit::of(op.permute.in, static_cast<int>(blockIdx.x));
  for (int i = static_cast<int>(threadIdx.x); i < units && choices[0].expert >= 0; i += kRouteThreads) {
    const RowUnit next = input[min(i + kRouteThreads, units - 1)];
#pragma unroll 8
    for (int k = 0; k < op.router.choices.width; ++k) RowUnit::of(op.permute.out, choices[k].place)[i] = unit;
    unit = next;
  }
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

}  // namespace

void run(Stream& stream, const MoeRouteOp& op) {
  const Routing& routing = op.router.routing;
  if (stream.counters() == nullptr || routing.experts >= kMaxExperts || routing.choices() > kMaxTopK) {
    launch_portable(stream, op.router);
    launch_portable(stream, op.sort);
    return launch_portable(stream, op.permute);
  }
  const int rows = op.router.rows.size;
  const auto launch = [&]<int Own> {
    if (rows <= kMaxRows)
      return stream.launch<moe_route_kernel<Own>>({dim3(rows), kRouteThreads + kWarp}, op);
    stream.launch<moe_count_kernel<Own>>({dim3(ceil_div(rows, kRouteWarps)), kRouteThreads},
                                         CountArgs{op, stream.counters()});
    stream.launch<moe_scatter_kernel>({dim3(rows), kRouteThreads}, op);
  };
  routing.kept_groups != routing.groups ? launch.operator()<0>()
  : routing.experts <= 4 * kWarp        ? launch.operator()<4>()
  : routing.experts <= 8 * kWarp        ? launch.operator()<8>()
                                        : launch.operator()<16>();
}

}  // namespace forerun::cuda
