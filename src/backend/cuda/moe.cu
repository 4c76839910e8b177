// Low-latency MoE routing and combine. For a few rows, top-k, sort and permute are fused in one kernel, since
// each alone would take longer to launch than to run. A block copies one row, and runs the router on all rows
// itself to learn where that row goes.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"

namespace forerun::cuda {
namespace {

constexpr int kRouteWarps = 8;
constexpr int kRouteThreads = kRouteWarps * kWarp;
constexpr int kMaxRows = 32;  // a row is one bit of RouteTables::takers
constexpr int kMaxExperts = 512;
constexpr int kMaxTopK = 16;

struct RouteTables {
  Row rows[kMaxRows];
  float bias[kMaxExperts];
  float scores[kRouteWarps][kMaxExperts];
  std::uint32_t sort_keys[kRouteWarps][kMaxExperts];
  ExpertChoice choices[kMaxRows * kMaxTopK];
  std::uint32_t takers[kMaxExperts];  // by expert: a bit for each row that chose it
  int starts[kMaxExperts + 1];
};

// Runs RouterTopKOp for all rows, on copies in shared memory.
template <int Experts>
__device__ void choose_for_all(const RouterTopKOp& op, RouteTables& shared) {
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  Routing routing = op.routing;
  if (Experts > 0) routing.experts = Experts;
  const RouterTopKOp near{routing,
                          op.bias != nullptr ? shared.bias : nullptr,
                          {shared.rows, op.rows.size},
                          {.data = shared.scores[warp]},
                          {shared.choices, op.choices.width},
                          {shared.sort_keys[warp]}};
  WarpTeam team;
  for (int row = warp; row < op.rows.size; row += kRouteWarps) {
#pragma unroll 4
    for (int i = team.rank(); i < routing.experts; i += kWarp)
      shared.scores[warp][i] = __ldcg(op.logits.row<float>(row) + i);
    near(team, row);
    team.sync();
    const int expert = team.rank() < near.choices.width ? near.choices[row][team.rank()].expert : -1;
    if (expert >= 0) atomicOr(&shared.takers[expert], 1U << row);
  }
}

// Computes each expert's first row, in one warp. Returns the number of experts that have rows.
__device__ int find_starts(int experts, RouteTables& shared) {
  WarpTeam team;
  const ThreadRange range(team, experts);
  int own = 0;
  int busy = 0;
  for (int expert = range.first; expert < range.end; ++expert) {
    own += __popc(shared.takers[expert]);
    busy += shared.takers[expert] != 0 ? 1 : 0;
  }
  int start = warp_sum_through(own) - own;
  for (int expert = range.first; expert < range.end; start += __popc(shared.takers[expert++]))
    shared.starts[expert] = start;
  if (team.rank() == kWarp - 1) shared.starts[experts] = start;
  return __reduce_add_sync(kWholeWarp, busy);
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
  RowUnit unit = input[min(thread, RowUnit::count_in(op.permute.in) - 1)];
  choose_for_all<Experts>(op.router, shared);
  __syncthreads();
  if (thread < kWarp) {
    const int busy = find_starts(experts, shared);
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
  for (int i = thread; i < RowUnit::count_in(op.permute.in) && own[0].expert >= 0; i += kRouteThreads) {
    const RowUnit next = input[min(i + kRouteThreads, RowUnit::count_in(op.permute.in) - 1)];
    for (int k = 0; k < top_k; ++k) RowUnit::of(op.permute.out, own[k].place)[i] = unit;
    unit = next;
  }
}

// Reading the choices before the wait is safe: the experts' first matmul lets no later kernel start until
// they are written.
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
  stream.launch<moe_combine_kernel>({dim3(Piece::count(op.out)), Piece::kCols}, op);
}

void run(Stream& stream, const MoeRouteOp& op) {
  const Routing& routing = op.router.routing;
  if (op.router.rows.size > kMaxRows || routing.experts > kMaxExperts || routing.top_k > kMaxTopK) {
    launch_portable(stream, op.router);
    launch_portable(stream, op.sort);
    return launch_portable(stream, op.permute);
  }
  const Launch shape{dim3(op.router.rows.size), kRouteThreads};
  routing.experts == 32    ? stream.launch<moe_route_kernel<32>>(shape, op)
  : routing.experts == 128 ? stream.launch<moe_route_kernel<128>>(shape, op)
  : routing.experts == 256 ? stream.launch<moe_route_kernel<256>>(shape, op)
                           : stream.launch<moe_route_kernel<0>>(shape, op);
}

}  // namespace forerun::cuda
