// Launches the rules of src/step/ops/, each as one kernel.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"
#include "ops/interop/interop.h"

namespace forerun::cuda {
namespace {

// One for each node of a usual tree, and few enough that a Hopper holds 4,096 teams at once.
constexpr int kItemThreads = 64;

// Each team that stacks rows adds up all those before its own, so there should be few.
constexpr int kMostStackingTeams = 1024;

template <class Step>
struct ItemArgs {
  Step step;
  int items;
  int each;  // for a team
};

template <class Step>
__global__ void __launch_bounds__(kItemThreads, kIsHopper && !ops::StacksRows<Step> ? 32 : 16)
    items_kernel(const __grid_constant__ ItemArgs<Step> args) {
  extern __shared__ int item_scratch[];
  __shared__ BlockTeam<kItemThreads>::Shared shared;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  BlockTeam<kItemThreads> team{shared};
  const int first = static_cast<int>(blockIdx.x) * args.each;
  ops::run_items(team, args.step, first,
                 ops::StacksRows<Step> ? min(first + args.each, args.items) : first + 1,
                 {item_scratch, ops::scratch_words_of(args.step)});
}

template <class Step>
struct ScanArgs {
  Step step;
  int items;
};

template <class Step>
__global__ void __launch_bounds__(ClusterTeam::kThreads)
    scans_kernel(const __grid_constant__ ScanArgs<Step> args) {
  __shared__ ClusterTeam::Shared shared;
  __shared__ SampleRoom room;
  let_next_kernel_start();
  ClusterTeam team(shared);
  wait_for_earlier_kernels();
  for (auto item = static_cast<int>(blockIdx.y); item < args.items; item += static_cast<int>(gridDim.y))
    args.step(team, item, room);
}

template <class Step>
void launch_op(Stream& stream, const Step& step) {
  if (step.items() == 0) return;
  if constexpr (ops::ScansVocabulary<Step>) {
    const int teams = lesser(step.items(), stream.multiprocessors());
    stream.launch<scans_kernel<Step>>(scan_of(stream, teams, step.vocabulary()),
                                      ScanArgs<Step>{step, step.items()});
  } else {
    const int each = ops::StacksRows<Step> ? ceil_div(step.items(), kMostStackingTeams) : 1;
    const int scratch_bytes = ops::scratch_words_of(step) * static_cast<int>(sizeof(int));
    stream.launch<items_kernel<Step>>(
        {dim3(ceil_div(step.items(), each)), kItemThreads, Part::kBookkeeping, scratch_bytes},
        ItemArgs<Step>{step, step.items(), each});
  }
}

}  // namespace

void run_op(Stream& stream, const ops::Rule& rule) {
  std::visit([&](const auto& step) { launch_op(stream, step); }, rule.step);
}

}  // namespace forerun::cuda
