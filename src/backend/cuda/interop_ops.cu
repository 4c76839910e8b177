// Launches the ops of ops/interop/, each as one kernel.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"

namespace forerun::cuda {
namespace {

// A thread for each node of a usual tree, and few enough that a Hopper GPU holds 4,096 teams at once.
constexpr int kItemThreads = 64;

// Each team of a StacksRows op adds up the rows of all earlier items, so there should be few teams.
constexpr int kMaxStackingTeams = 1024;

template <class T>
struct ItemArgs {
  T op;
  int items;
  int each;  // items per team
};

template <class T>
__global__ void __launch_bounds__(kItemThreads, kIsHopper && !interop::StacksRows<T> ? 32 : 16)
    items_kernel(const __grid_constant__ ItemArgs<T> args) {
  extern __shared__ int item_scratch[];
  __shared__ BlockTeam<kItemThreads>::Shared shared;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  BlockTeam<kItemThreads> team{shared};
  const int first = static_cast<int>(blockIdx.x) * args.each;
  interop::run_items(team, args.op, first,
                     interop::StacksRows<T> ? min(first + args.each, args.items) : first + 1,
                     {item_scratch, interop::scratch_words_of(args.op)});
}

template <class T>
struct ScanArgs {
  T op;
  int items;
};

template <class T>
__global__ void __launch_bounds__(ClusterTeam::kThreads)
    scans_kernel(const __grid_constant__ ScanArgs<T> args) {
  __shared__ ClusterTeam::Shared shared;
  __shared__ SampleWorkspace work;
  let_next_kernel_start();
  ClusterTeam team(shared);
  wait_for_earlier_kernels();
  for (auto item = static_cast<int>(blockIdx.y); item < args.items; item += static_cast<int>(gridDim.y))
    args.op(team, item, work);
}

template <class T>
void launch_op(Stream& stream, const T& op) {
  if (op.items() == 0) return;
  if constexpr (interop::ScansVocabulary<T>) {
    const int teams = lesser(op.items(), stream.multiprocessors());
    stream.launch<scans_kernel<T>>(logit_scan_launch(stream, teams, op.vocabulary()),
                                   ScanArgs<T>{op, op.items()});
  } else {
    const int each = interop::StacksRows<T> ? ceil_div(op.items(), kMaxStackingTeams) : 1;
    const int scratch_bytes = interop::scratch_words_of(op) * static_cast<int>(sizeof(int));
    stream.launch<items_kernel<T>>(
        {dim3(ceil_div(op.items(), each)), kItemThreads, Part::kBookkeeping, scratch_bytes},
        ItemArgs<T>{op, op.items(), each});
  }
}

}  // namespace

void launch_interop(Stream& stream, const Op& any) {
  std::visit(
      [&]<class T>(const T& op) {
        if constexpr (InteropOp<T>) launch_op(stream, op);
      },
      any);
}

}  // namespace forerun::cuda
