// GQA with heads that are too wide for one warp's registers. A block has 16 lines, and each of its warps a
// slice of 64 elements of them, so that only the scores are shared. The operands come straight from the
// cache: a thread loads eight neighbouring elements.
#include "backend/cuda/far_lines.cuh"

namespace forerun::cuda {
namespace far {
namespace {

constexpr int kSlice = kLargeHeadSlice;
constexpr int kMaxSlices = kMaxHeadDim / kSlice;
constexpr int kStepKeys = kWideStepKeys;
constexpr int kTilesAhead = 2;

using SliceMix = Partial<kSlice>;
using LinePair = Line[2];

// Calls visit(line, first element, index in `values`) for each eight elements that a thread has of a slice.
__device__ void for_each_eight(const LinePair& lines, auto visit) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (lines[i / 2].row >= 0)
      visit(lines[i / 2], static_cast<int>(threadIdx.x / kWarp * kSlice + threadIdx.x % 4 * 16) + i % 2 * 8,
            i);
  }
}

__device__ void store_part(const AttentionArgs& args, const LinePair& lines, int index, const SliceMix& mix) {
  for_each_eight(lines, [&](const Line& line, int element, int i) {
    const std::int64_t part = args.part(line.row, line.head, index);
    if (element == 0) args.softmaxes[part] = mix.softmax[i / 2];
    auto* out = reinterpret_cast<float4*>(args.values + part * args.cache.heads.stride + element);
    out[0] = {mix.values[0][i], mix.values[1][i], mix.values[2][i], mix.values[3][i]};
    out[1] = {mix.values[4][i], mix.values[5][i], mix.values[6][i], mix.values[7][i]};
  });
}

__device__ SliceMix load_part(const AttentionArgs& args, const LinePair& lines, int index) {
  SliceMix mix;
  for_each_eight(lines, [&](const Line& line, int element, int i) {
    const std::int64_t part = args.part(line.row, line.head, index);
    mix.softmax[i / 2] = args.softmaxes[part];
    const auto* in = reinterpret_cast<const float4*>(args.values + part * args.cache.heads.stride + element);
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      const float4 four = in[first / 4];
      mix.values[first][i] = four.x, mix.values[first + 1][i] = four.y;
      mix.values[first + 2][i] = four.z, mix.values[first + 3][i] = four.w;
    }
  });
  return mix;
}

// One warp's part of a block's work on the KV head blockIdx.y.
template <bool InBytes, int Keys>
class Slice {
 public:
  using Shared = float4[2][kMaxSlices][Keys / 8][kWarp];  // double-buffered, so a step needs one barrier

  __device__ Slice(const AttentionArgs& args, const LinePair& lines, Shared& shared)
      : args_(args), shared_(shared) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Line& line = lines[i / 2];
      const auto* query = reinterpret_cast<const uint4*>(args.queries.row<Bf16>(max(line.row, 0)) +
                                                         line.head * args.cache.heads.stride);
      queries_[i / 2][i % 2] =
          in_mma_order(line.row < 0 ? uint4{} : query[first_piece() + i % 2 * 4 + own_piece()]);
    }
  }

  // Lane i passes the cell of key i, whose contents must be finite even if no line sees it.
  __device__ void add_keys(SliceMix& mix, int own_cell, auto sees) {
    uint4 keys[Keys / 8][2];
    uint4 values[Keys / 4];
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) {
      keys[i / 2][i % 2] =
          load(__shfl_sync(kWholeWarp, own_cell, i / 2 * 8 + lane() / 4), 0, i % 2 * 4 + own_piece());
      values[i] = load(__shfl_sync(kWholeWarp, own_cell, i / 2 * 8 + lane() % 4 * 2 + i % 2), 1, lane() / 4);
    }
    float scores[Keys / 8][4] = {};
    score(keys, scores);
    mix.weigh<0>(scores, args_.scale, [&](int key) { return sees(0, key); });
    mix.weigh<1>(scores, args_.scale, [&](int key) { return sees(1, key); });
    mix.mix(scores, [&](int key, int element) {
      const auto of = [&](int i, int halves) {
        return __byte_perm(word_of(values[key / 4 + i], element / 16),
                           word_of(values[key / 4 + i + 1], element / 16), halves);
      };
      return uint4{of(0, 0x5410), of(2, 0x5410), of(0, 0x7632), of(2, 0x7632)};
    });
  }

 private:
  __device__ static int first_piece() { return static_cast<int>(threadIdx.x / kWarp) * (kSlice / 8); }
  // Four lanes have 32 elements of a query or key. Neighbours swap halves, so that each mma gets 16
  // consecutive elements, as a wgmma does. The order within an mma changes no bit.
  __device__ static int own_piece() { return lane() % 2 * 2 + lane() % 4 / 2; }
  __device__ static uint4 in_mma_order(uint4 piece) {
    const bool is_odd = lane() % 2 == 1;
    const std::uint32_t x = __shfl_xor_sync(kWholeWarp, is_odd ? piece.x : piece.z, 1);
    const std::uint32_t y = __shfl_xor_sync(kWholeWarp, is_odd ? piece.y : piece.w, 1);
    return is_odd ? uint4{x, y, piece.z, piece.w} : uint4{piece.x, piece.y, x, y};
  }
  __device__ static std::uint32_t word_of(uint4 words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
  }

  // Eight elements of a key (0) or a value (1).
  __device__ uint4 load(int cell, int kind, int piece) const {
    const KvLayer& cache = args_.cache;
    Bf16* tile = cache.keys(cell / kBlockTokens, static_cast<int>(blockIdx.y)) + kind * cache.tile_size();
    const int at = cell % kBlockTokens * (cache.heads.stride / 8) + first_piece() + piece;
    if constexpr (InBytes)
      return widen_piece(reinterpret_cast<const uint2*>(tile)[at], cache.scales(tile)[cell % kBlockTokens]);
    return reinterpret_cast<const uint4*>(tile)[at];
  }

  // Every warp adds up the slices' products in the same order.
  __device__ void score(const uint4 (&keys)[Keys / 8][2], float (&scores)[Keys / 8][4]) {
    auto& parts = shared_[phase_ ^= 1];
#pragma unroll
    for (int eight = 0; eight < Keys / 8; ++eight) {
      float own[4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 a = queries_[0][half];
        const uint4 b = queries_[1][half];
        const uint4 key = in_mma_order(keys[eight][half]);
        mma(own, {a.x, b.x, a.y, b.y}, key.x, key.y);
        mma(own, {a.z, b.z, a.w, b.w}, key.z, key.w);
      }
      parts[threadIdx.x / kWarp][eight][lane()] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    for (unsigned slice = 0; slice < blockDim.x / kWarp; ++slice) {
#pragma unroll
      for (int eight = 0; eight < Keys / 8; ++eight) {
        const float4 part = parts[slice][eight][lane()];
        scores[eight][0] += part.x, scores[eight][1] += part.y;
        scores[eight][2] += part.z, scores[eight][3] += part.w;
      }
    }
  }

  const AttentionArgs& args_;
  Shared& shared_;
  uint4 queries_[2][2];
  int phase_ = 0;
};

// Prefetches the walk's next tile, unless so many rows share it that it is in the L2 cache anyway.
__device__ void prefetch_tile(const AttentionArgs& args, const SequenceRows& run, Walk<>& ahead) {
  if (!ahead.goes_on() || run.rows > kMaxNodes) return;
  const int key = ahead.key + static_cast<int>(threadIdx.x) * kBlockTokens;
  if constexpr (kIsHopper) {
    if (key < min(ahead.key + kTileKeys, ahead.end) && key + kBlockTokens > ahead.begin)
      prefetch_flat(
          args.cache.keys(args.batch.blocks[run.slot][key / kBlockTokens], static_cast<int>(blockIdx.y)),
          2 * args.cache.tile_size() * static_cast<int>(sizeof(Bf16)));
  }
  ahead.advance();
}

// The grid is (row tile, KV head, worker).
template <bool InBytes>
__global__ void __launch_bounds__(kMaxSlices* kWarp)
    large_head_far_kernel(const __grid_constant__ AttentionArgs args) {
  __shared__ typename Slice<InBytes, kStepKeys>::Shared shared;
  let_next_kernel_start();
  const RowTile<kFewLines> rows(args, blockIdx.x, blockIdx.y);
  Walk walk = rows.walk(args);
  const LinePair lines = {rows.line(args, lane() / 4), rows.line(args, lane() / 4 + 8)};
  Walk ahead = walk;
  for (int tile = 0; tile < kTilesAhead; ++tile) prefetch_tile(args, rows.run, ahead);
  wait_for_earlier_kernels();
  if (!walk.goes_on()) return;

  Slice<InBytes, kStepKeys> slice(args, lines, shared);
  SliceMix segment;
  SliceMix folded;
  for (; walk.goes_on(); walk.advance()) {
    prefetch_tile(args, rows.run, ahead);
    for (int first = walk.key; first < min(walk.key + kTileKeys, walk.end); first += kStepKeys) {
      const int own_key = min(max(first + lane(), walk.begin), walk.end - 1);
      slice.add_keys(segment, cell_of(args.batch.blocks[rows.run.slot], own_key), [&](int which, int key) {
        return first + key >= lines[which].begin && first + key < lines[which].end;
      });
    }
    if (!walk.ends_segment()) continue;
    segment.end_segment();
    args.spread ? store_part(args, lines, walk.segment, segment) : folded.fold_in(segment);
    segment = {};
  }
  if (!args.spread) store_part(args, lines, 0, folded);
}

// The grid is (row, KV head), and the lines are its query heads.
template <bool InBytes>
__global__ void __launch_bounds__(kMaxSlices* kWarp)
    large_head_merge_kernel(const __grid_constant__ AttentionArgs args) {
  __shared__ typename Slice<InBytes, kNearKeys>::Shared shared;
  let_next_kernel_start();
  const Heads heads = args.cache.heads;
  const int row = static_cast<int>(blockIdx.x);
  const NearKeys keys(args, row);
  const auto line = [&](int in_group) {
    return in_group < heads.group() ? Line{row, static_cast<int>(blockIdx.y) * heads.group() + in_group}
                                    : Line{};
  };
  const int own_line = static_cast<int>(threadIdx.x % kWarp / 4);
  const LinePair lines = {line(own_line), line(own_line + 8)};
  wait_for_earlier_kernels();
  if (!keys.exist) return;

  SliceMix near;
  Slice<InBytes, kNearKeys>(args, lines, shared).add_keys(near, keys.cell, [&](int, int key) {
    return key >= keys.first_seen;
  });
  near.end_segment();
  SliceMix all;
#pragma unroll 4
  for (int part = keys.first_part; part < keys.end_part; ++part) all.fold_in(load_part(args, lines, part));
  all.fold_in(near);
  SliceMix sinks;
  sinks.softmax[0] = sink_of(args.cache, lines[0].head);
  sinks.softmax[1] = sink_of(args.cache, lines[1].head);
  all.fold_in(sinks);

  for_each_eight(lines, [&](const Line& own, int element, int i) {
    if (element == 0) args.write_log_sum(row, own.head, all.softmax[i / 2]);
    auto* out =
        reinterpret_cast<std::uint32_t*>(args.out.row<Bf16>(row) + own.head * heads.head_dim + element);
    const auto result = [&](int e) { return __fdividef(all.values[e][i], all.softmax[i / 2].total); };
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      if (element + e < heads.head_dim) out[e / 2] = pack_pair(result(e), result(e + 1));
    }
  });
}

template <bool InBytes>
void launch_large_head(Stream& stream, const AttentionArgs& args) {
  const Heads heads = args.cache.heads;
  const int threads = heads.stride / kSlice * kWarp;
  const bool are_long = args.batch.rows.size * heads.group() > kFewLines * args.batch.runs.size;
  if (stream.is_hopper() && !InBytes && heads.stride == kMaxHeadDim && !args.spread && are_long) {
    attend_large_head_wide(stream, args);
  } else {
    stream.launch<large_head_far_kernel<InBytes>>(
        {dim3(row_tiles(args, kFewLines), heads.kv, args.workers), threads}, args);
  }
  stream.launch<large_head_merge_kernel<InBytes>>({dim3(args.batch.rows.size, heads.kv), threads}, args);
}

}  // namespace
}  // namespace far

void attend_large_head(Stream& stream, const AttentionArgs& args) {
  args.cache.heads.is_int8 ? far::launch_large_head<true>(stream, args)
                           : far::launch_large_head<false>(stream, args);
}

}  // namespace forerun::cuda
