#pragma once

#include <cub/block/block_scan.cuh>

#include "backend/cuda/cluster.cuh"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/warp.cuh"
#include "ops/speculate/sample.h"

// The GPU's teams: a warp, a thread block and a thread block cluster. ops/team.h documents the interface.
namespace forerun::cuda {

struct Largest {
  __device__ static std::uint64_t in_warp(std::uint64_t own) {
    const std::uint32_t high = __reduce_max_sync(kWholeWarp, static_cast<std::uint32_t>(own >> 32));
    return std::uint64_t{high} << 32 |
           __reduce_max_sync(kWholeWarp, own >> 32 == high ? static_cast<std::uint32_t>(own) : 0);
  }
};

// A sum that saturates at kFull.
struct Sum {
  static constexpr std::uint64_t kFull = std::uint64_t{1} << 62;

  __device__ static std::uint64_t in_warp(std::uint64_t own) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2)
      own = lesser(own + __shfl_xor_sync(kWholeWarp, own, distance), kFull + 0);
    return own;
  }
};

// A sum of floats, passed as their bits.
struct FloatSum {
  __device__ static std::uint64_t in_warp(std::uint64_t own) {
    return __float_as_uint(warp_sum(__uint_as_float(static_cast<std::uint32_t>(own))));
  }
};

constexpr int kQuads = 5;

// A thread's next float4 loads from a matrix row, all in flight together.
template <class Team>
struct Quads {
  float4 at[kQuads] = {};

  __device__ Quads(const float* row, int first, int count) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (first + i * Team::size() * 4 < count)
        at[i] = *reinterpret_cast<const float4*>(row + first + i * Team::size() * 4);
    }
  }

  __device__ static void for_each(const float* row, int count, auto visit) {
    for (int first = Team::rank() * 4; first < count; first += kQuads * Team::size() * 4) {
      const Quads quads(row, first, count);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float values[4] = {quads.at[i].x, quads.at[i].y, quads.at[i].z, quads.at[i].w};
#pragma unroll
        for (int j = 0, token = first + i * Team::size() * 4; j < 4; ++j, ++token) {
          if (token < count) visit(values[j], token);
        }
      }
    }
  }
};

template <class Team>
__device__ void prefetch_floats(const float* values, int count) {
  for (int i = Team::rank() * kWarp; i < count; i += Team::size() * kWarp) prefetch_to_l1(values + i);
}

struct WarpTeam {
  static constexpr int kLoadsInFlight = Piece::kCols / kWarp;

  __device__ static int rank() { return static_cast<int>(threadIdx.x % kWarp); }
  __device__ static int size() { return kWarp; }
  __device__ static void sync() { __syncwarp(); }
  __device__ static void await_inputs() { wait_for_earlier_kernels(); }
  __device__ static void prefetch(const float* values, int count) {
    prefetch_floats<WarpTeam>(values, count);
  }
  __device__ static float sum(float value) {
    sync();
    return warp_sum(value);
  }
  __device__ static std::uint64_t max(std::uint64_t value) {
    sync();
    return Largest::in_warp(value);
  }
};

template <int Threads>
struct BlockTeam {
  static constexpr int kSize = Threads;
  static constexpr int kLoadsInFlight = 2;
  using Scan = cub::BlockScan<std::uint64_t, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Shared {
    typename Scan::TempStorage scan;
    std::uint64_t words[Threads / kWarp];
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
  __device__ static void raise(std::uint32_t* target, std::uint32_t value) { atomicMax(target, value); }

  __device__ static void for_each(const float* values, int count, auto visit) {
    Quads<BlockTeam>::for_each(values, count, visit);
  }

  __device__ static void await_inputs() { wait_for_earlier_kernels(); }
  __device__ static void prefetch(const float* values, int count) {
    prefetch_floats<BlockTeam>(values, count);
  }

  __device__ std::uint64_t max(std::uint64_t value) const { return reduce<Largest>(value); }
  __device__ float sum(float value) const {
    return __uint_as_float(static_cast<std::uint32_t>(reduce<FloatSum>(__float_as_uint(value))));
  }

  __device__ std::uint64_t sum_before(std::uint64_t value, std::uint64_t& total) const {
    std::uint64_t before = 0;
    Scan(shared.scan).ExclusiveSum(value, before, total);
    sync();
    return before;
  }

  template <class Reduction>
  __device__ std::uint64_t reduce(std::uint64_t value) const {
    value = Reduction::in_warp(value);
    if (rank() % kWarp == 0) shared.words[rank() / kWarp] = value;
    sync();
    value = Reduction::in_warp(rank() % kWarp < Threads / kWarp ? shared.words[rank() % kWarp] : 0);
    sync();
    return value;
  }
};

// Scans a row of logits with a cluster of any size. Its sums are integers, so the size changes no bit.
class ClusterTeam {
 public:
  static constexpr int kThreads = 1024;
  static constexpr int kMaxBlocks = 8;
  using Block = BlockTeam<kThreads>;
  struct Shared {
    Block::Shared block;
    // Double-buffered, since one block may be a reduction ahead of another.
    std::uint64_t words[2][kMaxBlocks];
    std::uint64_t arrived[2];
  };

  // Returns once all blocks have started, so that their shared memory may be written.
  __device__ explicit ClusterTeam(Shared& shared) : shared_(shared), block_{shared.block} {
    if constexpr (kIsHopper) {
      if (blocks() == 1) return;
      for (int i = 0; Block::rank() == 0 && i < 2; ++i) Barrier{shared_address(shared.arrived + i)}.init(1);
      publish_barriers();
      sync();
    }
  }

  __device__ static int blocks() { return Cluster::blocks(); }
  __device__ static int rank() { return Cluster::rank() * kThreads + Block::rank(); }
  __device__ static int size() { return blocks() * kThreads; }
  __device__ static void sync() { blocks() == 1 ? Block::sync() : Cluster::sync(); }
  template <class T>
  __device__ static T add(T* target, T value) {
    return Block::add(target, value);
  }
  __device__ std::uint64_t max(std::uint64_t value) { return reduce<Largest>(value); }

  __device__ Block& block() { return block_; }
  __device__ static bool in_first_block() { return Cluster::rank() == 0; }
  template <class T>
  __device__ static T& of_first_block(T& own) {
    return blocks() == 1 ? own : Cluster::in_block(0, own);
  }

  __device__ static void for_each(const float* logits, int count, auto visit) {
    Quads<ClusterTeam>::for_each(logits, count, visit);
  }

  __device__ static void add_to(float* sums, const float* logits, int count) {
    for (int first = rank() * 4; first < count; first += kQuads * size() * 4) {
      const Quads<ClusterTeam> a(sums, first, count);
      const Quads<ClusterTeam> b(logits, first, count);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if (first + i * size() * 4 >= count) break;
        *reinterpret_cast<float4*>(sums + first + i * size() * 4) = {
            a.at[i].x + b.at[i].x, a.at[i].y + b.at[i].y, a.at[i].z + b.at[i].z, a.at[i].w + b.at[i].w};
      }
    }
  }

  __device__ LogitSummary summarize(const float* logits, int count) {
    constexpr float kUnit = 0x1p40F;
    float top = -INFINITY;
    Token best = 0;
    for_each(logits, count, [&](float logit, int token) {
      if (logit > top) best = token;
      top = fmaxf(top, logit);
    });
    const std::uint64_t winner = max(argmax_key(top, best));
    top = value_of(winner);
    std::uint64_t sum = 0;
    float rough = 0;  // only to notice a NaN
    for_each(logits, count, [&](float logit, int) {
      const float weight = __expf(logit - top);
      sum += __float2ull_rn(weight * kUnit);
      rough += weight;
    });
    sum = reduce<Sum>(isnan(rough) ? Sum::kFull + 0 : sum);
    return {token_of(winner), top, sum == Sum::kFull ? NAN : logf(static_cast<float>(sum) / kUnit)};
  }

 private:
  // Unlike sync(), this makes no other writes visible to the cluster, since that would take a GPU-wide fence.
  template <class Reduction>
  __device__ std::uint64_t reduce(std::uint64_t value) {
    value = block_.reduce<Reduction>(value);
    if (!kIsHopper || blocks() == 1) return value;
    std::uint64_t* words = shared_.words[phase_ % 2];
    const Barrier arrived{shared_address(shared_.arrived + phase_ % 2)};
    if (Block::rank() == 0) arrived.arrive_expecting(blocks() * sizeof value);
    if (Block::rank() < blocks())
      send_to_block(Block::rank(), shared_address(words + Cluster::rank()), value, arrived);
    arrived.wait(phase_++ / 2 % 2);
    return Reduction::in_warp(Block::rank() % kWarp < blocks() ? words[Block::rank() % kWarp] : 0);
  }

  Shared& shared_;
  Block block_;
  int phase_ = 0;
};

}  // namespace forerun::cuda
