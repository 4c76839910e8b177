#pragma once

#include "backend/cuda/cluster.cuh"
#include "backend/cuda/row_tiles.cuh"
#include "backend/cuda/weight_tiles.cuh"

// A LoRA's shrink, A x. A matmul's epilogue does the expand.
namespace forerun::cuda {

struct Shrink {
  Matrix in;
  LoraView lora;
  Bf16* out;  // [row][rank]
};

constexpr int kShrinkRanks = 16;  // of a tile

// Split-K in a fixed order: chunks of 32 inputs are dealt round-robin to parts. A part is summed from zero,
// then the 8 parts of a team in order, then the teams in order. Blocks and warps only share out that work, so
// a row has the same bits under any schedule.
constexpr int kShrinkParts = 8;
constexpr int kMaxShrinkTeams = 8;
constexpr int kShrinkChunks = 4;  // of a part, which a warp can load in one trip to memory

// The number of teams on Hopper. Earlier GPUs have no clusters, and use one team.
HOST_DEVICE constexpr int shrink_teams(int inputs) {
  int teams = 1;
  while (teams < kMaxShrinkTeams && teams * kShrinkParts * kShrinkChunks * 32 < inputs) teams *= 2;
  return teams;
}

template <int Eights>
struct ShrinkRoom {
  float4 of_parts[kShrinkParts][Eights * kWarp];
  float4 of_teams[kMaxShrinkTeams][Eights * kWarp];
};

// Adds one part of a tile to `sums`, with the loads of `Held` chunks in flight together.
template <int Eights, int Held>
__device__ void sum_shrink_part(const Shrink& shrink, const Bf16* a, RowSpan rows, int first, int step,
                                float (&sums)[Eights][4]) {
  const int chunks = shrink.lora.inputs / 32;
  const auto* own = reinterpret_cast<const uint4*>(a + lane() / 4 * 2 * shrink.lora.inputs) + lane() % 4;
  for (; first < chunks; first += Held * step) {
    uint4 ranks[Held][2];
    uint4 x[Held][Eights];
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      const int chunk = first + i * step;
      ranks[i][0] = chunk < chunks ? __ldg(own + 4 * chunk) : uint4{};
      ranks[i][1] = chunk < chunks ? __ldg(own + 4 * (chunks + chunk)) : uint4{};
#pragma unroll
      for (int eight = 0; eight < Eights; ++eight) {
        const int row = rows.first + eight * 8 + lane() / 4;
        x[i][eight] = chunk < chunks && row < rows.end
                          ? reinterpret_cast<const uint4*>(shrink.in.row<Bf16>(row))[4 * chunk + lane() % 4]
                          : uint4{};
      }
    }
    // Both operands have a chunk's inputs in the same order, which is all that a dot product needs.
#pragma unroll
    for (int i = 0; i < Held * Eights; ++i) {
      const auto& [even, odd] = ranks[i / Eights];
      const uint4 inputs = x[i / Eights][i % Eights];
      mma(sums[i % Eights], {even.x, odd.x, even.y, odd.y}, inputs.x, inputs.y);
      mma(sums[i % Eights], {even.z, odd.z, even.w, odd.w}, inputs.z, inputs.w);
    }
  }
}

// Computes kShrinkRanks ranks for Eights * 8 rows. All threads of a cluster call it, and the first `Warps`
// warps of each block work. It waits for the earlier kernels.
template <int Eights, int Warps, int Held>
__device__ void shrink_tile(const Shrink& shrink, RowSpan rows, int first_rank, ShrinkRoom<Eights>& room) {
  const int teams = kIsHopper ? shrink_teams(shrink.lora.inputs) : 1;
  const bool is_shared = teams > 1 && Cluster::blocks() > 1;
  if (!is_shared && Cluster::rank() != 0) return;
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const Bf16* a =
      shrink.lora.a + (std::int64_t{rows.group} * shrink.lora.rank + first_rank) * shrink.lora.inputs;
  if constexpr (Eights <= 2) {
    constexpr int kLineValues = kLineBytes / sizeof(Bf16);
    for (int line = Cluster::rank() * threads + thread;
         line < kShrinkRanks * shrink.lora.inputs / kLineValues;
         line += (is_shared ? Cluster::blocks() : 1) * threads)
      prefetch_line(a + line * kLineValues);
  }
  if (is_shared) Cluster::sync();  // a block must have started before another writes to it
  wait_for_earlier_kernels();

  const auto total_of = [thread](const auto& addends, int count) {
    float4 total{};
#pragma unroll
    for (int i = 0; i < greater(kShrinkParts, kMaxShrinkTeams); ++i) {
      if (i >= count) break;
      const float4 addend = addends[i][thread];
      total = {total.x + addend.x, total.y + addend.y, total.z + addend.z, total.w + addend.w};
    }
    return total;
  };
  const bool adds = thread < Eights * kWarp;
  for (int team = Cluster::rank(); team < teams; team += Cluster::blocks()) {
    if (team != Cluster::rank()) __syncthreads();
    for (int part = thread / kWarp; part < kShrinkParts && thread < Warps * kWarp; part += Warps) {
      float sums[Eights][4] = {};
      sum_shrink_part<Eights, Held>(shrink, a, rows, team * kShrinkParts + part, teams * kShrinkParts, sums);
#pragma unroll
      for (int eight = 0; eight < Eights; ++eight)
        room.of_parts[part][eight * kWarp + thread % kWarp] = {sums[eight][0], sums[eight][1], sums[eight][2],
                                                               sums[eight][3]};
    }
    __syncthreads();
    if (!adds) continue;
    float4& slot = room.of_teams[team][thread];
    (is_shared ? Cluster::in_block(0, slot) : slot) = total_of(room.of_parts, kShrinkParts);
  }
  if (is_shared) Cluster::sync();
  if (!adds || Cluster::rank() != 0) return;
  const float4 total = total_of(room.of_teams, teams);
  const int row = rows.first + thread / kWarp * 8 + thread % 4 * 2;
  const int rank = first_rank + thread % kWarp / 4 * 2;
  // Volatile, since other blocks of this kernel may be waiting for them.
  volatile auto* out =
      reinterpret_cast<std::uint32_t*>(shrink.out + std::int64_t{row} * shrink.lora.rank + rank);
  if (row < rows.end) out[0] = pack_pair(total.x, total.z);
  if (row + 1 < rows.end) out[shrink.lora.rank / 2] = pack_pair(total.y, total.w);
}

// Marks a pair of values that a running kernel has not yet written. Rounding to bf16 never gives this NaN.
constexpr std::uint32_t kNotYet = 0xffffffffU;

}  // namespace forerun::cuda
