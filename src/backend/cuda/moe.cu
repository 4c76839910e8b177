// The steps around the experts, where latency counts. A few rows are routed in one kernel, since each step
// alone would take longer to start than to run. A block copies one row. To know where, it chooses for all
// rows itself.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"

namespace forerun::cuda {
namespace {

constexpr int kRouteWarps = 8;
constexpr int kRouteThreads = kRouteWarps * kWarp;
constexpr int kMostRows = 32;  // a bit for each
constexpr int kMostExperts = 512;
constexpr int kMostChosen = 16;

struct RouteTables {
  Row rows[kMostRows];
  float bias[kMostExperts];
  float scores[kRouteWarps][kMostExperts];
  std::uint32_t standings[kRouteWarps][kMostExperts];
  Choice choices[kMostRows * kMostChosen];
  std::uint32_t takers[kMostExperts];  // the rows that chose an expert
  int starts[kMostExperts + 1];
};

// The rule, on copies in shared memory.
template <int Experts>
__device__ void choose_for_all(const ChooseExperts& rule, RouteTables& shared) {
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  Routing routing = rule.routing;
  if (Experts > 0) routing.experts = Experts;
  const ChooseExperts near{routing,
                           rule.bias != nullptr ? shared.bias : nullptr,
                           {shared.rows, rule.rows.size},
                           {.data = shared.scores[warp]},
                           {shared.choices, rule.choices.width},
                           {shared.standings[warp]}};
  WarpTeam team;
  for (int row = warp; row < rule.rows.size; row += kRouteWarps) {
#pragma unroll 4
    for (int i = team.rank(); i < routing.experts; i += kWarp)
      shared.scores[warp][i] = __ldcg(rule.logits.row<float>(row) + i);
    near(team, row);
    team.sync();
    const int expert = team.rank() < near.choices.width ? near.choices[row][team.rank()].expert : -1;
    if (expert >= 0) atomicOr(&shared.takers[expert], 1U << row);
  }
}

// For one warp. Returns the number of experts that have rows.
__device__ int find_starts(int experts, RouteTables& shared) {
  WarpTeam team;
  const Share share(team, experts);
  int own = 0;
  int busy = 0;
  for (int expert = share.first; expert < share.end; ++expert) {
    own += __popc(shared.takers[expert]);
    busy += shared.takers[expert] != 0 ? 1 : 0;
  }
  int start = warp_sum_through(own) - own;
  for (int expert = share.first; expert < share.end; start += __popc(shared.takers[expert++]))
    shared.starts[expert] = start;
  if (team.rank() == kWarp - 1) shared.starts[experts] = start;
  return __reduce_add_sync(kWholeWarp, busy);
}

// With the number of experts known, and not 0, their loops unroll.
template <int Experts>
__global__ void __launch_bounds__(kRouteThreads) route_kernel(const __grid_constant__ RouteJob job) {
  __shared__ RouteTables shared;
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  const int row = static_cast<int>(blockIdx.x);
  const int experts = Experts > 0 ? Experts : job.choose.routing.experts;
  const int chosen = job.choose.routing.chosen;
  if (thread < job.choose.rows.size) shared.rows[thread] = job.choose.rows[thread];
  for (int i = thread; i < experts; i += kRouteThreads) {
    shared.takers[i] = 0;
    if (job.choose.bias != nullptr) shared.bias[i] = job.choose.bias[i];
  }
  __syncthreads();
  const RowUnit* input = RowUnit::of(job.copy.in, row);
  wait_for_earlier_kernels();
  RowUnit unit = input[min(thread, RowUnit::count_in(job.copy.in) - 1)];
  choose_for_all<Experts>(job.choose, shared);
  __syncthreads();
  if (thread < kWarp) {
    const int busy = find_starts(experts, shared);
    if (row == 0 && thread == 0) atomicAdd(job.group.touched.data, busy);
  }
  __syncthreads();
  for (int i = thread; i <= experts && row == 0; i += kRouteThreads) job.group.starts[i] = shared.starts[i];

  Choice* own = shared.choices + row * chosen;
  if (thread < chosen) {
    Choice& choice = own[thread];
    if (choice.expert >= 0)
      choice.place = shared.starts[choice.expert] + __popc(shared.takers[choice.expert] & ((1U << row) - 1));
    job.choose.choices[row][thread] = choice;
  }
  __syncthreads();
  for (int i = thread; i < RowUnit::count_in(job.copy.in) && own[0].expert >= 0; i += kRouteThreads) {
    const RowUnit next = input[min(i + kRouteThreads, RowUnit::count_in(job.copy.in) - 1)];
    for (int k = 0; k < chosen; ++k) RowUnit::of(job.copy.out, own[k].place)[i] = unit;
    unit = next;
  }
}

// The choices are older than the experts' first product, which let no kernel start before they were written.
__global__ void __launch_bounds__(Piece::kCols) mix_kernel(const __grid_constant__ MixExperts rule) {
  __shared__ Choice choices[kMostChosen];
  let_next_kernel_start();
  const Piece piece(rule.out, static_cast<int>(blockIdx.x));
  if (threadIdx.x < rule.choices.width)
    choices[threadIdx.x] = rule.choices[piece.row][static_cast<int>(threadIdx.x)];
  __syncthreads();
  const int col = piece.first + static_cast<int>(threadIdx.x);
  const float* sources[kMostChosen];
#pragma unroll
  for (int i = 0; i < kMostChosen; ++i) {
    const bool counts = i < rule.choices.width && choices[i].expert >= 0;
    sources[i] = counts ? rule.results.row<float>(choices[i].place) + col : nullptr;
  }
  float* target = rule.out.row<float>(piece.row) + col;
  wait_for_earlier_kernels();
  if (col >= piece.end) return;
  float sum = rule.adds ? *target : 0;
  float results[kMostChosen];
#pragma unroll
  for (int i = 0; i < kMostChosen; ++i) results[i] = sources[i] != nullptr ? *sources[i] : 0;
#pragma unroll
  for (int i = 0; i < kMostChosen; ++i) {
    if (sources[i] != nullptr) sum += choices[i].weight * results[i];
  }
  *target = sum;
}

}  // namespace

bool mix_few(Stream& stream, const MixExperts& rule) {
  if (rule.choices.width > kMostChosen) return false;
  stream.launch<mix_kernel>({dim3(Piece::count(rule.out)), Piece::kCols}, rule);
  return true;
}

bool route_few(Stream& stream, const RouteJob& job) {
  const Routing& routing = job.choose.routing;
  if (job.choose.rows.size > kMostRows || routing.experts > kMostExperts || routing.chosen > kMostChosen)
    return false;
  const Launch shape{dim3(job.choose.rows.size), kRouteThreads};
  routing.experts == 32    ? stream.launch<route_kernel<32>>(shape, job)
  : routing.experts == 128 ? stream.launch<route_kernel<128>>(shape, job)
  : routing.experts == 256 ? stream.launch<route_kernel<256>>(shape, job)
                           : stream.launch<route_kernel<0>>(shape, job);
  return true;
}

}  // namespace forerun::cuda
