#pragma once

#include <cmath>

#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

// GQA with split-KV, as in flash-decoding. A row's far keys are cut into segments fixed by position. Each
// segment gives a partial softmax from a fresh start, and these are folded left to right, the near keys last,
// so which block computes which segment changes no bit. A *line* is one query head of one row.
namespace forerun::cuda {

constexpr int kTileKeys = 64;
constexpr int kMaxTiledHeadDim = 128;
constexpr int kHopperTiledHeadDim = 256;  // on Hopper, bf16 KV tiles of this width fit shared memory too
constexpr int kMaxHeadDim = 512;
// The kernels of wider heads and of MLA, for few rows and for many, must sum in the same order. Scores are
// added up from slices, and on Hopper MLA splits its keys into several shares.
constexpr int kWideStepKeys = 32;  // in one step of the online softmax
constexpr int kLargeHeadSlice = 64;
constexpr int kMlaSliceSteps = 9;  // of 16 elements
constexpr int kMaxMlaShares = 16;

// MLA splits a row's keys into this many shares, each with its own softmax. More shares give a decode step
// more blocks, but give a prompt more partial softmaxes to merge.
HOST_DEVICE constexpr int mla_shares(int keys) {
  return lesser(ceil_div(keys, 128), lesser(greater(ceil_div(keys, 512), 8), kMaxMlaShares + 0));
}

// Segments grow with position: short ones spread a short context over the GPU, long ones keep their number
// down. They have 128 keys up to position 2,048, then 512 up to 8,192, then 2,048. One block takes a whole
// segment, so a decode step slows down at those two positions and little in between.
HOST_DEVICE constexpr int segment_of(int key) {
  return key < 2048 ? key / 128 : key < 8192 ? 16 + (key - 2048) / 512 : 28 + (key - 8192) / 2048;
}
HOST_DEVICE constexpr int segment_start(int segment) {
  return segment < 16   ? segment * 128
         : segment < 28 ? 2048 + (segment - 16) * 512
                        : 8192 + (segment - 28) * 2048;
}

HOST_DEVICE inline int far_end(int position) { return greater(position + 1 - kNearKeys, 0); }

// A softmax subtracts a *top* from its scores, in base-2 units. The top need only lie within this distance of
// the largest score, because bf16 weights have fp32's range. As in FlashAttention-4, it moves only when it
// must, so the sums so far rarely need rescaling.
constexpr int kTopSlack = 40;

// Where a softmax's top moves to. kLargest gives the largest score a weight of exactly 1. kZeroIfNear takes 0
// if that is within the slack, so a new segment mostly needs no maximum. The far keys of heads up to 256 use
// it.
enum class Top { kLargest, kZeroIfNear };

// The state of an online softmax: its top, or -inf before the first key, and the sum of its weights.
struct __align__(8) Softmax {
  float top = -INFINITY;
  float total = 0;

  __device__ float log_sum() const { return (top + __log2f(total)) * (1 / kLog2E); }
};

// A head's attention sink, as a partial softmax.
__device__ inline Softmax sink_of(const KvLayer& cache, int head) {
  return cache.sinks != nullptr ? Softmax{cache.sinks[head] * kLog2E, 1} : Softmax{};
}

// The value to subtract from scores. It is 0 if all keys are masked, so that they weigh 0 and not NaN.
__device__ inline float origin_for(float top) { return top == -INFINITY ? 0 : top; }

// Merges the partial softmax `next` into `state`. operator() then merges an element of their weighted values.
struct Fold {
  float old_share;
  float new_share;

  __device__ Fold(Softmax& state, Softmax next) {
    const float top = fmaxf(state.top, next.top);
    old_share = exp2_fast(state.top - origin_for(top));
    new_share = exp2_fast(next.top - origin_for(top));
    state = {top, (*this)(state.total, next.total)};
  }
  __device__ float operator()(float old_value, float new_value) const {
    return fmaf(new_value, new_share, old_value * old_share);
  }
};

// A total counts the weights as the values get them, rounded to bf16. A dominant weight's rounding then
// cancels.
__device__ inline float sum_of_pair(std::uint32_t weights) { return first_of(weights) + second_of(weights); }

// An online softmax step for one of a thread's two lines: turns dot products into weights, and returns the
// factor that rescales the earlier ones. If the line sees none of these keys, its state keeps every bit. Each
// of the line's four threads holds a part of the total.
template <int Which, Top Rule = Top::kLargest, int Eights, class Sees>
__device__ float weigh_line(Softmax& state, float (&scores)[Eights][4], float scale, Sees sees) {
  float top = -INFINITY;
#pragma unroll
  for (int i = 0; i < 2 * Eights; ++i) {
    float& score = scores[i / 2][2 * Which + i % 2];
    if (!sees(i / 2 * 8 + static_cast<int>(threadIdx.x % 4) * 2 + i % 2)) score = -INFINITY;
    top = fmaxf(top, score);
  }
  top = warp_max<4>(top) * scale;
  top = top > state.top + kTopSlack ? (Rule == Top::kZeroIfNear && fabsf(top) <= kTopSlack ? 0 : top)
                                    : state.top;
  const float shrink = exp2_fast(state.top - origin_for(top));
  state = {top, state.total * shrink};
#pragma unroll
  for (int i = 0; i < Eights; ++i) {
    float* pair = scores[i] + 2 * Which;
    pair[0] = exp2_fast(fmaf(pair[0], scale, -origin_for(top)));
    pair[1] = exp2_fast(fmaf(pair[1], scale, -origin_for(top)));
    state.total += sum_of_pair(pack_pair(pair[0], pair[1]));
  }
  return shrink;
}

// Sets the scores outside each line's range of keys to -inf. They lie as in a row of mma accumulators.
template <int Size>
__device__ void mask_scores(float (&scores)[Size], const int2 (&ranges)[2]) {
  // A bit for each of the thread's scores of one line whose key lies before `end`.
  const auto before = [](int end) {
    const int own = min(max(end - static_cast<int>(threadIdx.x % 4) * 2, 0), 2 * Size);
    return __funnelshift_lc(~0U, 0, own / 8 * 2 + min(own % 8, 2));
  };
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const unsigned seen = before(ranges[which].y) & ~before(ranges[which].x);
#pragma unroll
    for (int i = 0; i < Size / 2; ++i) {
      if ((seen & 1U << i) == 0) scores[i / 2 * 4 + 2 * which + i % 2] = -INFINITY;
    }
  }
}

// Packs the weights of the 16 keys from `key` on as an mma's A operand.
template <int Eights>
__device__ void pack_weights(const float (&weights)[Eights][4], int key, std::uint32_t (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    a[i] = pack_pair(weights[key / 8 + i / 2][i % 2 * 2], weights[key / 8 + i / 2][i % 2 * 2 + 1]);
}

// A warp's online softmax and weighted values over tiles of keys, for 16 lines. A thread has two lines, and
// in each line two of every 8 keys or elements.
template <int Width>
struct RunningMix {
  Softmax softmax[2];  // the totals are complete only after end_segment()
  float values[Width / 8][4] = {};

  template <int Which, Top Rule = Top::kLargest, int Eights, class Sees>
  __device__ void weigh(float (&scores)[Eights][4], float scale, Sees sees) {
    const float shrink = weigh_line<Which, Rule>(softmax[Which], scores, scale, sees);
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) values[i / 2][2 * Which + i % 2] *= shrink;
  }

  // Adds weights times values. operands(key, element) gives the B operands of 16 keys and 16 elements, of
  // which x and y serve the first 8 elements.
  template <int Eights, class Operands>
  __device__ void mix(const float (&weights)[Eights][4], Operands operands) {
#pragma unroll
    for (int key = 0; key < 8 * Eights; key += 16) {
      std::uint32_t a[4];
      pack_weights(weights, key, a);
#pragma unroll
      for (int element = 0; element < Width; element += 16) {
        const uint4 b = operands(key, element);
        mma(values[element / 8], a, b.x, b.y);
        mma(values[element / 8 + 1], a, b.z, b.w);
      }
    }
  }

  __device__ void end_segment() {
#pragma unroll
    for (Softmax& state : softmax) state.total = warp_sum<4>(state.total);
  }
};

struct AttentionArgs {
  Matrix queries;
  KvLayer cache;
  Batch batch;
  Matrix out;
  float scale;  // from dot products to scores
  // Split-KV: a row and head has a partial result (a *part*) for each segment, and one for the near keys.
  // Otherwise it has one, already folded.
  bool spread;
  bool finishes;  // the far kernel takes the near keys too, and needs no partial results
  int parts;
  // For each tile and KV head, along the grid's z: the blocks that take the near keys, whose result is then
  // the last part, and after them those that share the segments.
  int near_blocks;
  int workers;
  Softmax* softmaxes;
  float* values;
  float4* folds;  // fold_scratch_bytes()
  float* log_sums;

  __device__ void write_log_sum(int row, int head, Softmax softmax) const {
    if (log_sums != nullptr) log_sums[head * batch.rows.size + row] = softmax.log_sum();
  }
  __device__ std::int64_t part(int row, int head, int index) const {
    return (std::int64_t{row} * cache.heads.queries + head) * parts + index;
  }
};

// What a warp needs to finish a row: its near keys, and the range of its far keys' partial results.
struct NearKeys {
  bool exist;  // false for a padding row
  int first_seen;
  int cell;  // lane i has the cell of near key i, or of the last key if i is outside the window
  int first_part = 0;
  int end_part = 0;

  __device__ NearKeys(const AttentionArgs& args, int row) {
    const Row info = args.batch.rows[row];
    const int listed = args.batch.near_cells[row][lane() % kNearKeys];
    const int begin = args.cache.first_key(info.window_end());
    const int end = far_end(info.position);
    exist = info.run >= 0;
    first_seen = begin - (info.position - kNearKeys + 1);
    cell = __shfl_sync(kWholeWarp, listed, lane() >= first_seen ? lane() : kNearKeys - 1);
    if (begin >= end) return;
    first_part = args.spread ? segment_of(begin) : 0;
    end_part = args.spread ? segment_of(end - 1) + 1 : 1;
  }
};

// Calls launch.operator()<Width, InBytes>().
void with_cache_shape(Heads heads, auto launch) {
  if (heads.stride == kHopperTiledHeadDim) return launch.template operator()<kHopperTiledHeadDim, false>();
  if (heads.stride == 64)
    return heads.is_int8 ? launch.template operator()<64, true>() : launch.template operator()<64, false>();
  heads.is_int8 ? launch.template operator()<128, true>() : launch.template operator()<128, false>();
}

// A block takes up to this many (row, query head) pairs of one run and one KV head.
constexpr int kTileLines = 64;
constexpr int kWideLines = 128;
constexpr int kNearRows = kTileKeys / kNearKeys;  // rows whose near keys fill a tile
constexpr int kFewLines = 16;  // heads wider than kMaxTiledHeadDim take these in place of kTileLines

// A bound on the tiles of rows, since only the device knows each run's length.
inline int row_tiles(const AttentionArgs& args, int lines) {
  return (args.batch.rows.size - 1) / (lines / args.cache.heads.group()) + args.batch.runs.size;
}

void attend_far(Stream& stream, const AttentionArgs& args, int lines);
// Writes the results, after a kernel that has left partial ones.
void merge_parts(Stream& stream, const AttentionArgs& args);
// Hopper's kernels for wide heads fold their segments in global memory, with a part for each multiprocessor.
inline std::size_t fold_scratch_bytes(const Stream& stream) {
  return stream.is_hopper() ? sizeof(float) * kTileLines * kMaxHeadDim * stream.multiprocessors() : 0;
}

// The kernels for many rows. They run only on Hopper, on a bf16 cache. attend_wide() takes the near keys too
// if args.finishes, and attend_large_head_wide(), for heads of 512, never does.
void attend_wide(Stream& stream, const AttentionArgs& args);
void attend_large_head_wide(Stream& stream, const AttentionArgs& args);
// If a row has few heads, attend_mla_wide() takes this many rows of a prompt at once.
HOST_DEVICE inline int mla_rows_together(const MlaAttentionOp& op) {
  return op.window == 0 && !op.entries.are_compressed() ? greater(kTileLines / op.heads(), 1) : 1;
}
void attend_mla_wide(Stream& stream, const MlaAttentionOp& op);

void attend_large_head(Stream& stream, const AttentionArgs& args);  // includes the near keys

}  // namespace forerun::cuda
