// Launches the rules and the team steps of src/step/.
#include <cub/block/block_scan.cuh>

#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {
namespace {

constexpr int kRuleThreads = 64;
constexpr int kLookupThreads = 256;
constexpr int kGrowThreads = 128;
constexpr int kPickThreads = 1024;

template <class Step>
struct RuleArgs {
  Step step;
  int count;
};

template <class Step>
__global__ void rule_kernel(const __grid_constant__ RuleArgs<Step> args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int i = static_cast<int>(blockIdx.x * kRuleThreads + threadIdx.x);
  if (i < args.count) args.step(i);
}

// See SoloTeam.
template <int Threads>
struct BlockTeam {
  using Scan = cub::BlockScan<std::uint64_t, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Shared {
    typename Scan::TempStorage scan;
    std::uint64_t words[Threads / kWarp];
    float sums[Threads / kWarp];
  };
  Shared& shared;

  __device__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ static int size() { return Threads; }
  __device__ static void sync() { __syncthreads(); }

  __device__ static std::uint32_t add(std::uint32_t* target, std::uint32_t value) {
    return atomicAdd(target, value);
  }
  __device__ static std::uint64_t add(std::uint64_t* target, std::uint64_t value) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(target), value);
  }

  __device__ std::uint64_t max(std::uint64_t value) const {
    return across_block(value, shared.words, [](std::uint64_t own) {
      const std::uint32_t high = __reduce_max_sync(kWholeWarp, static_cast<std::uint32_t>(own >> 32));
      return std::uint64_t{high} << 32 |
             __reduce_max_sync(kWholeWarp, own >> 32 == high ? static_cast<std::uint32_t>(own) : 0);
    });
  }

  __device__ std::uint64_t sum_before(std::uint64_t value, std::uint64_t& total) const {
    std::uint64_t before = 0;
    Scan(shared.scan).ExclusiveSum(value, before, total);
    sync();
    return before;
  }

  __device__ LogitSummary summarize(const float* logits, int count) const {
    float top = -INFINITY;
    Token best = 0;
    for_each_logit(logits, count, [&](float logit, int token) {
      if (logit > top) best = token;
      top = fmaxf(top, logit);
    });
    best = token_of(max(contender(top, best)));
    top = logits[best];
    float sum = 0;
    for_each_logit(logits, count, [&](float logit, int) { sum += __expf(logit - top); });
    return {best, logf(across_block(sum, shared.sums, [](float own) { return warp_sum(own); }))};
  }

 private:
  // `reduce` works across a warp, and ignores zeros.
  template <class T, class Reduce>
  __device__ static T across_block(T value, T* slots, Reduce reduce) {
    value = reduce(value);
    if (rank() % kWarp == 0) slots[rank() / kWarp] = value;
    sync();
    value = reduce(rank() % kWarp < Threads / kWarp ? slots[rank() % kWarp] : T{});
    sync();
    return value;
  }

  // In ascending order, with several wide loads in flight. Tokens past the end have a logit of minus
  // infinity.
  template <class Visit>
  __device__ static void for_each_logit(const float* logits, int count, Visit visit) {
    constexpr int kLoads = 4;
    for (int first = rank() * 4; first < count; first += kLoads * Threads * 4) {
      float4 quads[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * Threads * 4 < count)
          quads[i] = *reinterpret_cast<const float4*>(logits + first + i * Threads * 4);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const float values[4] = {quads[i].x, quads[i].y, quads[i].z, quads[i].w};
#pragma unroll
        for (int j = 0, token = first + i * Threads * 4; j < 4; ++j, ++token)
          visit(token < count ? values[j] : -INFINITY, token);
      }
    }
  }
};

__global__ void __launch_bounds__(kLookupThreads) lookup_kernel(const __grid_constant__ LookupJob job) {
  __shared__ BlockTeam<kLookupThreads>::Shared shared;
  __shared__ Matches matches;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  BlockTeam<kLookupThreads> team{shared};
  look_up(team, job, static_cast<int>(blockIdx.x), matches);
}

__global__ void __launch_bounds__(kPickThreads) guess_kernel(const __grid_constant__ GuessJob job) {
  __shared__ BlockTeam<kPickThreads>::Shared shared;
  __shared__ GuessList list;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  BlockTeam<kPickThreads> team{shared};
  guess_at(team, job, static_cast<int>(blockIdx.x), list);
}

__global__ void __launch_bounds__(kGrowThreads) grow_kernel(const __grid_constant__ GrowJob job) {
  __shared__ BlockTeam<kGrowThreads>::Shared shared;
  __shared__ Nursery nursery;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  BlockTeam<kGrowThreads> team{shared};
  grow_level(team, job, static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.x) * job.width, nursery);
}

__global__ void __launch_bounds__(kPickThreads) trim_kernel(const __grid_constant__ TrimJob job) {
  __shared__ BlockTeam<kPickThreads>::Shared shared;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  BlockTeam<kPickThreads> team{shared};
  forerun::trim(team, job);
}

__global__ void __launch_bounds__(kPickThreads) pick_kernel(const __grid_constant__ PickJob job) {
  __shared__ BlockTeam<kPickThreads>::Shared shared;
  __shared__ Histogram histogram;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  BlockTeam<kPickThreads> team{shared};
  const PickScratch scratch(job, static_cast<int>(blockIdx.x));
  for (int index = static_cast<int>(blockIdx.x); index < job.batch.logit_rows.size;
       index += static_cast<int>(gridDim.x)) {
    const int row = job.batch.logit_rows[index];
    if (row < 0) return;
    const int run = job.batch.rows[row].run;
    const Pick pick = pick_at(team, job, run, index - job.batch.runs[run].first_logit, scratch, histogram);
    if (team.rank() == 0) job.picks[index] = pick;
  }
}

}  // namespace

void run(Stream& stream, const Rule& rule, int count) {
  std::visit(
      [&]<class Step>(const Step& step) {
        stream.launch<rule_kernel<Step>>(
            {dim3(ceil_div(count, kRuleThreads)), kRuleThreads, Kind::kBookkeeping},
            RuleArgs<Step>{step, count});
      },
      rule);
}

void lookup(Stream& stream, const LookupJob& job) {
  stream.launch<lookup_kernel>({dim3(job.turns.size), kLookupThreads, Kind::kBookkeeping}, job);
}

void guess(Stream& stream, const GuessJob& job) {
  stream.launch<guess_kernel>({dim3(job.batch.rows.size), kPickThreads, Kind::kBookkeeping}, job);
}

void grow(Stream& stream, const GrowJob& job) {
  stream.launch<grow_kernel>({dim3(job.turns.size), kGrowThreads, Kind::kBookkeeping}, job);
}

void trim(Stream& stream, const TrimJob& job) {
  stream.launch<trim_kernel>({dim3(1), kPickThreads, Kind::kBookkeeping}, job);
}

void pick(Stream& stream, const PickJob& job) {
  const int teams = lesser(job.batch.logit_rows.size, stream.multiprocessors());
  stream.launch<pick_kernel>({dim3(teams), kPickThreads, Kind::kBookkeeping}, job);
}

}  // namespace forerun::cuda
