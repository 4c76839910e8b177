// Launches the rules and the team steps of src/step/.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"

namespace forerun::cuda {
namespace {

constexpr int kRuleThreads = 64;
constexpr int kTeamThreads = 256;
using Team = BlockTeam<kTeamThreads>;

template <class Step>
struct RuleArgs {
  Step step;
  int count;
};

template <class Step>
__global__ void rule_kernel(const __grid_constant__ RuleArgs<Step> args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if constexpr (TeamRule<Step>) {
    __shared__ Team::Shared shared;
    Team team{shared};
    args.step(team, args.count);
  } else {
    const int i = static_cast<int>(blockIdx.x * kRuleThreads + threadIdx.x);
    if (i < args.count) args.step(i);
  }
}

template <class Step>
using TeamFor = BlockTeam<ByHead<Step> ? 128 : kTeamThreads>;

template <class Step>
__global__ void __launch_bounds__(TeamFor<Step>::kSize) teams_kernel(const __grid_constant__ Step step) {
  __shared__ typename TeamFor<Step>::Shared shared;
  let_next_kernel_start();
  if (!ReadsAhead<Step>) wait_for_earlier_kernels();
  TeamFor<Step> team{shared};
  step(team, static_cast<int>(blockIdx.x));
  if (ReadsAhead<Step>) wait_for_earlier_kernels();  // it may have had nothing to do
}

__global__ void __launch_bounds__(kTeamThreads) lookup_kernel(const __grid_constant__ LookupJob job) {
  __shared__ Team::Shared shared;
  __shared__ Matches matches;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Team team{shared};
  look_up(team, job, static_cast<int>(blockIdx.x), matches);
}

__global__ void __launch_bounds__(kTeamThreads) grow_kernel(const __grid_constant__ GrowJob job) {
  __shared__ Team::Shared shared;
  __shared__ Nursery nursery;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Team team{shared};
  grow_level(team, job, static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.x) * job.width, nursery);
}

__global__ void __launch_bounds__(kTeamThreads) trim_kernel(const __grid_constant__ TrimJob job) {
  __shared__ Team::Shared shared;
  __shared__ Grades grades;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Team team{shared};
  forerun::trim(team, job, grades);
}

__global__ void __launch_bounds__(ClusterTeam::kThreads) guess_kernel(const __grid_constant__ GuessJob job) {
  __shared__ ClusterTeam::Shared shared;
  __shared__ GuessList list;
  let_next_kernel_start();
  if (threadIdx.x == 0) list.size = 0;
  ClusterTeam team(shared);
  wait_for_earlier_kernels();
  guess_at(team, job, static_cast<int>(blockIdx.y), list);
}

__global__ void __launch_bounds__(ClusterTeam::kThreads) pick_kernel(const __grid_constant__ PickJob job) {
  __shared__ ClusterTeam::Shared shared;
  __shared__ SampleRoom room;
  let_next_kernel_start();
  ClusterTeam team(shared);
  wait_for_earlier_kernels();
  const PickScratch scratch(job, static_cast<int>(blockIdx.y));
  for (int index = static_cast<int>(blockIdx.y); index < job.batch.logit_rows.size;
       index += static_cast<int>(gridDim.y)) {
    const int row = job.batch.logit_rows[index];
    if (row < 0) return;
    const int run = job.batch.rows[row].run;
    const int node = index - job.batch.runs[run].first_logit;
    if (node < 0) continue;  // a scored row
    const Pick pick = pick_at(team, job, run, node, scratch, room);
    if (team.rank() == 0) job.picks[index] = pick;
  }
}

__global__ void __launch_bounds__(ClusterTeam::kThreads) score_kernel(const __grid_constant__ ScoreJob job) {
  __shared__ ClusterTeam::Shared shared;
  let_next_kernel_start();
  ClusterTeam team(shared);
  wait_for_earlier_kernels();
  for (int index = static_cast<int>(blockIdx.y); index < job.batch.logit_rows.size;
       index += static_cast<int>(gridDim.y)) {
    score_row(team, job, index);
  }
}

}  // namespace

// Few rows of a large vocabulary get several multiprocessors each. Clusters that fill the GPU do not all fit
// at once.
Launch scan_of(const Stream& stream, int teams, int columns) {
  constexpr int kLeastColumns = 16'000;  // of a block, to pay for the cluster's barriers
  int blocks = stream.is_hopper() ? ClusterTeam::kMaxBlocks : 1;
  while (blocks > 1 && (2 * teams * blocks > stream.multiprocessors() || columns < blocks * kLeastColumns))
    blocks /= 2;
  return {
      .grid = dim3(blocks, teams), .threads = ClusterTeam::kThreads, .part = Part::kScans, .cluster = blocks};
}

void run(Stream& stream, const Rule& rule, int count) {
  std::visit(
      [&]<class Step>(const Step& step) {
        const int blocks = TeamRule<Step> ? 1 : ceil_div(count, kRuleThreads);
        stream.launch<rule_kernel<Step>>(
            {dim3(blocks), TeamRule<Step> ? kTeamThreads : kRuleThreads, Part::kBookkeeping},
            RuleArgs<Step>{step, count});
      },
      rule);
}

void run_teams(Stream& stream, const RowRule& rule, int count) {
  const Part part = std::holds_alternative<MoveLatents>(rule) ? Part::kBookkeeping : Part::kLayers;
  std::visit(
      [&]<class Step>(const Step& step) {
        stream.launch<teams_kernel<Step>>({dim3(count), TeamFor<Step>::kSize, part}, step);
      },
      rule);
}

void lookup(Stream& stream, const LookupJob& job) {
  stream.launch<lookup_kernel>({dim3(job.turns.size), kTeamThreads, Part::kLookup}, job);
}

void guess(Stream& stream, const GuessJob& job) {
  stream.launch<guess_kernel>(scan_of(stream, job.batch.rows.size, job.logits.cols), job);
}

void grow(Stream& stream, const GrowJob& job) {
  stream.launch<grow_kernel>({dim3(job.turns.size), kTeamThreads, Part::kBookkeeping}, job);
}

void trim(Stream& stream, const TrimJob& job) {
  stream.launch<trim_kernel>({dim3(1), kTeamThreads, Part::kBookkeeping}, job);
}

void pick(Stream& stream, const PickJob& job) {
  const int teams = lesser(job.batch.logit_rows.size, stream.multiprocessors());
  stream.launch<pick_kernel>(scan_of(stream, teams, job.logits.cols), job);
}

void score(Stream& stream, const ScoreJob& job) {
  const int teams = lesser(job.batch.logit_rows.size, stream.multiprocessors());
  stream.launch<score_kernel>(scan_of(stream, teams, job.logits.cols), job);
}

}  // namespace forerun::cuda
