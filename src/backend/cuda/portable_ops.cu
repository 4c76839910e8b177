// Launches the portable ops, and the kernel ops of ops/speculate/, whose bodies are written for any team.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"

namespace forerun::cuda {
namespace {

constexpr int kPerThreadBlock = 64;
constexpr int kBlockWarps = 4;
constexpr int kTeamThreads = 256;
using Team = BlockTeam<kTeamThreads>;

template <class T>
struct CountedArgs {
  T op;
  int count;
};

template <class T>
__global__ void per_thread_kernel(const __grid_constant__ CountedArgs<T> args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int i = static_cast<int>(blockIdx.x * kPerThreadBlock + threadIdx.x);
  if (i < args.count) args.op(i);
}

template <class T>
__global__ void __launch_bounds__(kTeamThreads) per_team_kernel(const __grid_constant__ T op) {
  __shared__ Team::Shared shared;
  let_next_kernel_start();
  if (!ReadsAhead<T>) wait_for_earlier_kernels();
  Team team{shared};
  op(team, static_cast<int>(blockIdx.x));
  if (ReadsAhead<T>) wait_for_earlier_kernels();  // the op may have returned without waiting
}

template <class T>
__global__ void __launch_bounds__(kBlockWarps* kWarp)
    per_warp_kernel(const __grid_constant__ CountedArgs<T> args) {
  let_next_kernel_start();
  if (!ReadsAhead<T>) wait_for_earlier_kernels();
  WarpTeam team;
  if (const int item = static_cast<int>(blockIdx.x) * kBlockWarps + uniform_warp(); item < args.count)
    args.op(team, item);
  if (ReadsAhead<T>) wait_for_earlier_kernels();
}

template <class T>
void launch_teams(Stream& stream, const T& op) {
  const Part part = IsBookkeeping<T> ? Part::kBookkeeping : Part::kLayers;
  if constexpr (MayRunInWarps<T>) {
    if (op.runs_in_warps())
      return stream.launch<per_warp_kernel<T>>(
          {dim3(ceil_div(op.items(), kBlockWarps)), kBlockWarps * kWarp, part},
          CountedArgs<T>{op, op.items()});
  }
  if (op.items() > 0) stream.launch<per_team_kernel<T>>({dim3(op.items()), kTeamThreads, part}, op);
}

__global__ void __launch_bounds__(kTeamThreads) lookup_kernel(const __grid_constant__ LookupOp op) {
  __shared__ Team::Shared shared;
  __shared__ Matches matches;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Team team{shared};
  look_up(team, op, static_cast<int>(blockIdx.x), matches);
}

__global__ void __launch_bounds__(kTeamThreads) expand_tree_kernel(const __grid_constant__ ExpandTreeOp op) {
  __shared__ Team::Shared shared;
  __shared__ ExpandScratch scratch;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Team team{shared};
  expand_level(team, op, static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.x) * op.width, scratch);
  if (blockIdx.x == 0 && threadIdx.x == 0) op.next_rows[0] = op.seqs.size * op.width;
}

__global__ void __launch_bounds__(kTeamThreads) trim_trees_kernel(const __grid_constant__ TrimTreesOp op) {
  __shared__ Team::Shared shared;
  __shared__ ScoreHistogram histogram;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Team team{shared};
  trim_to_budget(team, op, histogram);
}

__global__ void __launch_bounds__(ClusterTeam::kThreads)
    draft_top_k_kernel(const __grid_constant__ DraftTopKOp op) {
  __shared__ ClusterTeam::Shared shared;
  __shared__ DraftList list;
  let_next_kernel_start();
  if (threadIdx.x == 0) list.size = 0;
  ClusterTeam team(shared);
  wait_for_earlier_kernels();
  draft_top_k_at(team, op, static_cast<int>(blockIdx.y), list);
}

__global__ void __launch_bounds__(ClusterTeam::kThreads) sample_kernel(const __grid_constant__ SampleOp op) {
  __shared__ ClusterTeam::Shared shared;
  __shared__ SampleWorkspace work;
  let_next_kernel_start();
  ClusterTeam team(shared);
  wait_for_earlier_kernels();
  const SampleScratch scratch(op, static_cast<int>(blockIdx.y));
  for (int index = static_cast<int>(blockIdx.y); index < op.batch.logit_rows.size;
       index += static_cast<int>(gridDim.y)) {
    const int row = op.batch.logit_rows[index];
    if (row < 0) return;
    const int run = op.batch.rows[row].run;
    const int node = index - op.batch.runs[run].first_logit;
    if (node < 0) continue;  // a row for prompt log-probabilities
    const SampledToken sampled = sample_at(team, op, run, node, scratch, work);
    if (team.rank() == 0) op.samples[index] = sampled;
  }
}

__global__ void __launch_bounds__(ClusterTeam::kThreads)
    logprobs_kernel(const __grid_constant__ LogprobsOp op) {
  __shared__ ClusterTeam::Shared shared;
  let_next_kernel_start();
  ClusterTeam team(shared);
  wait_for_earlier_kernels();
  for (int index = static_cast<int>(blockIdx.y); index < op.batch.logit_rows.size;
       index += static_cast<int>(gridDim.y)) {
    logprobs_at(team, op, index);
  }
}

}  // namespace

// Few rows of a large vocabulary get a cluster of several multiprocessors each. The clusters use at most half
// of the GPU, since they would not all fit at once if they filled it.
Launch logit_scan_launch(const Stream& stream, int teams, int columns) {
  constexpr int kMinColumns = 4000;  // of a block, to pay for the cluster's barriers
  int blocks = stream.is_hopper() ? ClusterTeam::kMaxBlocks : 1;
  while (blocks > 1 && (2 * teams * blocks > stream.multiprocessors() || columns < blocks * kMinColumns))
    blocks /= 2;
  return {
      .grid = dim3(blocks, teams), .threads = ClusterTeam::kThreads, .part = Part::kScans, .cluster = blocks};
}

void launch_portable(Stream& stream, const Op& any) {
  std::visit(
      [&]<class T>(const T& op) {
        if constexpr (PerThreadOp<T>) {
          stream.launch<per_thread_kernel<T>>(
              {dim3(ceil_div(op.items(), kPerThreadBlock)), kPerThreadBlock, Part::kBookkeeping},
              CountedArgs<T>{op, op.items()});
        } else if constexpr (PerTeamOp<T>) {
          launch_teams(stream, op);
        } else {
          launch_interop(stream, any);
        }
      },
      any);
}

void run(Stream& stream, const LookupOp& op) {
  stream.launch<lookup_kernel>({dim3(op.seqs.size), kTeamThreads, Part::kLookup}, op);
}

void run(Stream& stream, const DraftTopKOp& op) {
  stream.launch<draft_top_k_kernel>(logit_scan_launch(stream, op.batch.rows.size, op.logits.cols), op);
}

void run(Stream& stream, const ExpandTreeOp& op) {
  stream.launch<expand_tree_kernel>({dim3(op.seqs.size), kTeamThreads, Part::kBookkeeping}, op);
}

void run(Stream& stream, const TrimTreesOp& op) {
  stream.launch<trim_trees_kernel>({dim3(1), kTeamThreads, Part::kBookkeeping}, op);
}

void run(Stream& stream, const SampleOp& op) {
  const int teams = lesser(op.batch.logit_rows.size, stream.multiprocessors());
  stream.launch<sample_kernel>(logit_scan_launch(stream, teams, op.logits.cols), op);
}

void run(Stream& stream, const LogprobsOp& op) {
  const int teams = lesser(op.batch.logit_rows.size, stream.multiprocessors());
  stream.launch<logprobs_kernel>(logit_scan_launch(stream, teams, op.logits.cols), op);
}

}  // namespace forerun::cuda
