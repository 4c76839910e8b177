// Attention for many rows with up to 512 values: MLA, and GQA with heads of 512. A persistent block takes 64
// lines, whose fp32 output does not fit one warpgroup's registers. So it has a warpgroup for each stage: one
// fetches a tile of 64 keys, one computes their scores and weights, and two add up 256 values each.
//
// A `Job` gives the lines and walks over their keys. It has the arithmetic of its kernel for few rows:
//   kKeyWidth, kSliceSteps    a score is the sum of slices, each of this many mma steps
//   kKeysAreValues            whether the values are the first elements of the keys
//   Job(args, index), count(args), fold_scratch(args)
//   goes_on(), ends_segment(), advance()
//   width(), scale()          the keys' real width, and the factor from dot products to scores
//   key(i), value_offset()    where the tile's key i is, or null for zeros; and its value, from there
//   load_queries(to)          called by the scoring warpgroup
//   seen(which)               the range of the tile's keys that a thread's line sees
//   first_softmax(args, index, which)  what comes before the first segment
//   finish(mix, first)        takes the result for the elements from `first` on
#pragma once

#include "backend/cuda/hopper/channel.cuh"
#include "backend/cuda/hopper/folded.cuh"
#include "backend/cuda/kv_tile.cuh"

namespace forerun::cuda::staged {

constexpr int kGroup = 128;  // threads of a warpgroup
constexpr int kStepKeys = kWideStepKeys;
constexpr int kOwnValues = kMaxHeadDim / 2;

__device__ inline int group_thread() { return static_cast<int>(threadIdx.x % kGroup); }
__device__ inline int own_line(int which) { return group_thread() / kWarp * 16 + which * 8 + lane() / 4; }

// What the scoring warpgroup passes on for one tile.
struct TileWeights {
  uint4 weights[kTileKeys / 16][kGroup];  // A operands
  float2 factors[kTileLines];             // for the values so far, before each of the two steps
  Softmax softmaxes[kTileLines];          // if the tile ends a segment
  std::uint8_t rescales[2][4];            // for each step and warp: whether any of those factors is not 1
  int job;                                // -1 ends the block
  bool ends_segment;
  bool ends_job;
};

template <class Job>
struct Room {
  using Tile = Lines<kTileKeys, Job::kKeyWidth>;

  // A ring of two tiles, or one for keys and one for values.
  unsigned char tile_bytes[2][Tile::kBytes];
  unsigned char query_bytes[Tile::kBytes];
  TileWeights weights;
  Channel<2> tiles;
  Channel<1> passed;

  // The uses of `tiles` that hold a step's keys and its values.
  __device__ static unsigned keys_of(unsigned step) { return Job::kKeysAreValues ? step : 2 * step; }
  __device__ static unsigned values_of(unsigned step) { return Job::kKeysAreValues ? step : 2 * step + 1; }
  __device__ Tile tile(unsigned use) const { return {shared_address(tile_bytes[use % 2])}; }
  __device__ Tile queries() const { return {shared_address(query_bytes)}; }
};

// Calls visit(job, index) for each of the block's jobs that has keys.
template <class Job>
__device__ void for_each_job(const typename Job::Args& args, auto visit) {
  for (int index = static_cast<int>(blockIdx.x); index < Job::count(args);
       index += static_cast<int>(gridDim.x)) {
    if (Job job(args, index); uniform(job.goes_on() ? 1 : 0) != 0) visit(job, index);
  }
}

// Each warp copies 16 keys of a tile.
template <class Job>
__device__ void fetch_tiles(const typename Job::Args& args, Room<Job>& room) {
  const int first = group_thread() / kWarp * 16;
  unsigned use = 0;
  for_each_job<Job>(args, [&](Job& job, int) {
    for (; job.goes_on(); job.advance()) {
      const auto own = reinterpret_cast<std::uintptr_t>(job.key(first + lane() % 16));
#pragma unroll 1
      for (int half = 0; half < (Job::kKeysAreValues ? 1 : 2); ++half, ++use) {
        room.tiles.await_empty(use);
#pragma unroll 4
        for (int i = 0; i < 16; ++i) {
          const auto* key = reinterpret_cast<const Bf16*>(__shfl_sync(kWholeWarp, own, i));
          const Bf16* from = key + half * job.value_offset() + 8 * lane();
#pragma unroll
          for (int piece = 0; piece < Job::kKeyWidth / 8; piece += kWarp) {
            if (piece + lane() < Job::kKeyWidth / 8)
              copy_async(room.tile(use).at(first + i, piece + lane()), from + 8 * piece,
                         key != nullptr && 8 * (piece + lane()) < job.width());
          }
        }
        room.tiles.publish(use);
      }
    }
  });
  commit_copies();
  await_copies<0>();
}

template <class Job>
__device__ void score(const Room<Job>& room, unsigned use, float (&scores)[kTileKeys / 2]) {
  using Tile = typename Room<Job>::Tile;
  const std::uint64_t a = describe_operand(room.queries().base);
  const std::uint64_t b = describe_operand(uniform(static_cast<int>(room.tile(use).base)));
  float slice[kTileKeys / 2] = {};
#pragma unroll
  for (int first = 0; first < Job::kKeyWidth / 16; first += Job::kSliceSteps) {
    pin(slice);
    wgmma_fence();
#pragma unroll
    for (int step = first; step < first + Job::kSliceSteps; ++step)
      wgmma(OfBf16{}, slice, a + Tile{}.at(0, 2 * step) / 16, b + Tile{}.at(0, 2 * step) / 16, step > first);
    wgmma_commit();
    wgmma_wait<0>();
    pin(slice);
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) scores[i] = first == 0 ? slice[i] : scores[i] + slice[i];
  }
}

template <class Job>
__device__ void weigh_tiles(const typename Job::Args& args, Room<Job>& room) {
  using StepScores = float[kStepKeys / 8][4];
  TileWeights& out = room.weights;
  unsigned step = 0;
  const auto sync = [] { asm volatile("bar.sync 1, %0;" ::"n"(kGroup) : "memory"); };
  for_each_job<Job>(args, [&](Job& job, int index) {
    sync();
    job.load_queries(room.queries());
    fence_async_proxy();
    sync();
    Softmax softmax[2];
    for (bool goes_on = true; goes_on; ++step) {
      float scores[kTileKeys / 2];
      room.tiles.await_full(room.keys_of(step));
      fence_async_proxy();
      score(room, room.keys_of(step), scores);
      if constexpr (!Job::kKeysAreValues) room.tiles.release(room.keys_of(step), 2);
      const int2 seen[] = {job.seen(0), job.seen(1)};
      if (__any_sync(kWholeWarp, max(seen[0].x, seen[1].x) > 0 || min(seen[0].y, seen[1].y) < kTileKeys))
        mask_scores(scores, seen);
      auto& steps = reinterpret_cast<StepScores(&)[2]>(scores);
      const auto weigh = [&]<int Which> {
        const auto all = [](int) { return true; };
        const float first = weigh_line<Which>(softmax[Which], steps[0], job.scale(), all);
        return float2{first, weigh_line<Which>(softmax[Which], steps[1], job.scale(), all)};
      };
      const float2 factors[] = {weigh.template operator()<0>(), weigh.template operator()<1>()};
      const bool ends_segment = job.ends_segment();
      job.advance();
      goes_on = uniform(job.goes_on() ? 1 : 0) != 0;

      room.passed.await_empty(step);
#pragma unroll
      for (int i = 0; i < kTileKeys / 16; ++i) {
        std::uint32_t a[4];
        pack_weights(steps[i / 2], i % 2 * 16, a);
        out.weights[i][group_thread()] = {a[0], a[1], a[2], a[3]};
      }
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        if (lane() % 4 == 0) out.factors[own_line(which)] = factors[which];
        if (!ends_segment) continue;
        const float total = warp_sum<4>(softmax[which].total);
        if (lane() % 4 == 0) out.softmaxes[own_line(which)] = {softmax[which].top, total};
        softmax[which] = {};
      }
      const bool rescales[] = {__any_sync(kWholeWarp, factors[0].x != 1 || factors[1].x != 1) != 0,
                               __any_sync(kWholeWarp, factors[0].y != 1 || factors[1].y != 1) != 0};
      if (lane() < 2)
        out.rescales[lane()][group_thread() / kWarp] = (lane() == 0 ? rescales[0] : rescales[1]) ? 1 : 0;
      if (group_thread() == 0) out.job = index, out.ends_segment = ends_segment, out.ends_job = !goes_on;
      room.passed.publish(step);
    }
  });
  room.passed.await_empty(step);
  if (group_thread() == 0) out.job = -1;
  room.passed.publish(step);
}

// Adds one tile to the warpgroup's half of the values. Returns whether the tile ends a segment, and a job.
template <class Job>
__device__ int2 add_tile(const Room<Job>& room, unsigned step, int half, bool keeps,
                         RunningMix<kOwnValues>& mix) {
  using Tile = typename Room<Job>::Tile;
  auto& sums = reinterpret_cast<float (&)[kOwnValues / 2]>(mix.values);
  const TileWeights& in = room.weights;
  const Tile tile = room.tile(room.values_of(step));
  const std::uint64_t b =
      describe_operand(uniform(static_cast<int>(tile.at(0, half * kOwnValues / 8))), Tile::kHalfBytes);
  room.tiles.await_full(room.values_of(step));
  fence_async_proxy();
  room.passed.await_full(step);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float factors[] = {(&in.factors[own_line(0)].x)[i], (&in.factors[own_line(1)].x)[i]};
    const uint4 words[] = {in.weights[2 * i][group_thread()], in.weights[2 * i + 1][group_thread()]};
    // All warps of a warpgroup must wait for their wgmmas at the same places.
    if ((keeps || i > 0) && uniform(*reinterpret_cast<const int*>(in.rescales[i])) != 0) {
      wgmma_wait<0>();
      pin(sums);
#pragma unroll
      for (int j = 0; j < kOwnValues / 2; ++j) sums[j] *= factors[j % 4 / 2];
      pin(sums);
    }
    wgmma_fence();
    // ptxas checks a wgmma against the registers at launch, not those after setmaxnreg, so N is only 128.
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4 a = words[j / 2];
      wgmma_from_registers<1>(reinterpret_cast<float (*)[kOwnValues / 4]>(sums)[j % 2], {a.x, a.y, a.z, a.w},
                              b + Tile{}.at(i * kStepKeys + j / 2 * 16, j % 2 * kOwnValues / 16) / 16,
                              keeps || i + j / 2 > 0);
    }
    wgmma_commit();
  }
  mix.softmax[0] = in.softmaxes[own_line(0)];
  mix.softmax[1] = in.softmaxes[own_line(1)];
  const int2 ends{uniform(in.ends_segment ? 1 : 0), uniform(in.ends_job ? 1 : 0)};
  room.passed.release(step);
  wgmma_wait<0>();
  pin(sums);
  room.tiles.release(room.values_of(step));
  return ends;
}

template <class Job>
__device__ void add_values(const typename Job::Args& args, const Room<Job>& room, int half) {
  float4* scratch =
      Job::fold_scratch(args) + blockIdx.x * kFoldQuads<kOwnValues> + half * kGroup + group_thread();
  RunningMix<kOwnValues> mix;
  for (unsigned step = 0;;) {
    room.passed.await_full(step);
    const int index = uniform(room.weights.job);
    if (index < 0) return;
    Folded<kOwnValues> folded(scratch, Job::first_softmax(args, index, 0),
                              Job::first_softmax(args, index, 1));
    for (bool keeps = false;;) {
      pin(reinterpret_cast<float (&)[kOwnValues / 2]>(mix.values));
      const auto [ends_segment, ends_job] = add_tile(room, step++, half, keeps, mix);
      if (ends_job != 0) break;
      keeps = ends_segment == 0;
      if (!keeps) folded.add(mix);
    }
    folded.finish(mix);
    Job(args, index).finish(mix, half * kOwnValues);
  }
}

template <class Job>
__global__ void __launch_bounds__(4 * kGroup, 1)
    staged_attention_kernel(const __grid_constant__ typename Job::Args args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& room = *reinterpret_cast<Room<Job>*>(memory);
  let_next_kernel_start();
  if (threadIdx.x == 0) room.tiles.init(8, 4), room.passed.init(8, 4);
  __syncthreads();
  wait_for_earlier_kernels();
  if (const int group = uniform_warp() / 4; group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    fetch_tiles<Job>(args, room);
  } else if (group == 1) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    weigh_tiles<Job>(args, room);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
    add_values<Job>(args, room, group - 2);
  }
}

template <class Job>
void launch(Stream& stream, const typename Job::Args& args) {
  stream.launch<staged_attention_kernel<Job>>(
      {.grid = dim3(lesser(Job::count(args), stream.multiprocessors())),
       .threads = 4 * kGroup,
       .shared_bytes = sizeof(Room<Job>)},
      args);
}

}  // namespace forerun::cuda::staged
