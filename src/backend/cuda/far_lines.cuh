// Attention over far keys, on tensor cores. All rows of a run share those keys, each up to its own end, so a
// tree needs no mask.
#pragma once

#include "backend/cuda/far_feed.cuh"
#include "backend/cuda/hoisting.cuh"

namespace forerun::cuda::far {

// One query head of one row, and the far keys that it sees. The range is empty for a line that pads a tile.
struct Line {
  int row = -1;
  int head = 0;
  int begin = 0;
  int end = 0;
  int first_near = 0;  // the first near key that it sees

  // `span` is the row's first key and its position.
  __device__ static Line of(int row, int head, int2 span) {
    return {row, head, span.x, far_end(span.y), span.x - (span.y - kNearKeys + 1)};
  }
  __device__ static int2 span_of(const AttentionArgs& args, int row) {
    const Row info = args.batch.rows[row];
    return {args.cache.first_key(info.window_end()), info.position};
  }
};

// Stores a warp's partial result for `Own` elements of each line, from `first` on.
template <int Width, int Own>
__device__ void store_part(const AttentionArgs& args, const Line (&lines)[2], int index, int first,
                           const RunningMix<Own>& mix) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    if (lines[which].row < 0) continue;
    const std::int64_t part = args.part(lines[which].row, lines[which].head, index);
    if (threadIdx.x % 4 + first == 0) args.softmaxes[part] = mix.softmax[which];
    auto* out = reinterpret_cast<float2*>(args.values + part * Width + first) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < Own / 8; ++i) out[i * 4] = {mix.values[i][2 * which], mix.values[i][2 * which + 1]};
  }
}

// Shared memory in which warps that share their lines exchange scores: [a thread's line][warp][lane].
using ScoreBoard = float4[2][kTileKeys / 16][kWarp];

// The partial attention result of a warp's 16 lines, for `Own` elements of each. If Own < Width, the block's
// warps share the lines.
template <int Width, int Own = Width>
struct Partial : RunningMix<Own> {
  using RunningMix<Own>::softmax;
  using RunningMix<Own>::values;

  using Half = typename KvTile<Width>::Half;
  using Scores = float[kTileKeys / 8][4];
  using Queries = std::uint32_t[Width / 16][4];

  __device__ static int first_element() {
    return Own < Width ? static_cast<int>(threadIdx.x / kWarp) * Own : 0;
  }

  // `count` is the number of real lines from this warp's first on. On Hopper a wgmma needs all four warps, so
  // those without lines take part too.
  __device__ void add_keys(const Queries& queries, const Line (&lines)[2], int count, KvTile<Width> tile,
                           int first_key, float scale, ScoreBoard* board) {
    if (!kIsHopper && count <= 0) return;
    Scores scores = {};
    Own < Width ? score_together(queries, tile, count, scores, *board) : score(queries, tile, scores);
    const auto sees_all = [first_key](const Line& line) {
      return (line.row < 0) | ((first_key >= line.begin) & (first_key + kTileKeys <= line.end));
    };
    const auto seen_by = [first_key](const Line& line) {
      return [begin = line.begin - first_key, end = line.end - first_key](int key) {
        return key >= begin && key < end;
      };
    };

    if (!__all_sync(kWholeWarp, sees_all(lines[0]) & sees_all(lines[1]))) {
      this->template weigh<0, Top::kZeroIfNear>(scores, scale, seen_by(lines[0]));
      if (Own == Width || count > 8)
        this->template weigh<1, Top::kZeroIfNear>(scores, scale, seen_by(lines[1]));
    } else if (count > 0) {
      this->template weigh<0, Top::kZeroIfNear>(scores, scale, [](int) { return true; });
      if (Own == Width || count > 8)
        this->template weigh<1, Top::kZeroIfNear>(scores, scale, [](int) { return true; });
    }
    add_values(scores, tile);
  }

  // Scores the 16 keys from `key` on, with mma.sync.
  __device__ static void score_some(const Queries& queries, KvTile<Width> tile, int key,
                                    float (&scores)[2][4]) {
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
      const uint4 b = tile.keys().as_keys(key, step * 16);
      mma(scores[0], queries[step], b.x, b.y);
      mma(scores[1], queries[step], b.z, b.w);
    }
  }

  __device__ static void score_together(const Queries& queries, KvTile<Width> tile, int count, Scores& scores,
                                        ScoreBoard& board) {
    const int warp = static_cast<int>(threadIdx.x / kWarp);
    float own[2][4] = {};
    score_some(queries, tile, 16 * warp, own);
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      board[i / 2][warp][lane()] = {own[0][i], own[0][i + 1], own[1][i], own[1][i + 1]};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      if (i > 0 && count <= 8) break;
#pragma unroll
      for (int eight = 0; eight < kTileKeys / 8; eight += 2) {
        const float4 four = board[i / 2][eight / 2][lane()];
        scores[eight][i] = four.x, scores[eight][i + 1] = four.y;
        scores[eight + 1][i] = four.z, scores[eight + 1][i + 1] = four.w;
      }
    }
  }

  __device__ static void score(const Queries& queries, KvTile<Width> tile, Scores& scores) {
    if constexpr (kIsHopper) {
      auto& sums = reinterpret_cast<float (&)[kTileKeys / 2]>(scores);
      const std::uint64_t keys = describe_operand(tile.keys().base);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < Width / 16; ++step)
        wgmma_from_registers<0>(sums, queries[step], keys + Half{}.at(0, 2 * step) / 16, step > 0);
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
    } else {
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16)
        score_some(queries, tile, key, reinterpret_cast<float (&)[2][4]>(scores[key / 8]));
    }
  }

  __device__ void add_values(const Scores& weights, KvTile<Width> tile) {
    if constexpr (kIsHopper && Own == Width) {
      auto& sums = reinterpret_cast<float (&)[Width / 2]>(values);
      std::uint32_t a[kTileKeys / 16][4];
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16) pack_weights(weights, key, a[key / 16]);
      const std::uint64_t b = describe_operand(tile.values().base, Half::kHalfBytes);
      pin(sums);
      wgmma_fence();
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16)
        wgmma_from_registers<1>(sums, a[key / 16], b + Half{}.at(key, 0) / 16, 1);
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
    } else {
      this->mix(weights, [tile](int key, int element) {
        return tile.values().as_values(key, first_element() + element);
      });
    }
  }

  __device__ void fold_line(int which, Softmax next, const float (&mixed)[Own / 8][4]) {
    const Fold fold(softmax[which], next);
#pragma unroll
    for (int i = 0; i < Own / 4; ++i) {
      float& value = values[i / 2][2 * which + i % 2];
      value = fold(value, mixed[i / 2][2 * which + i % 2]);
    }
  }

  __device__ void fold_in(const Partial& next) {
    fold_line(0, next.softmax[0], next.values);
    fold_line(1, next.softmax[1], next.values);
  }

  __device__ void store(const AttentionArgs& args, const Line (&lines)[2], int index) const {
    store_part<Width>(args, lines, index, first_element(), *this);
  }
};

// The rows of a block with `Count` lines.
template <int Count>
struct RowTile {
  int kv_head;
  SequenceRows run;
  int first_row;
  int rows;

  // The first tiles of all runs come first, so that those without rows crowd no multiprocessor. Run i's
  // further ones are numbered from first_row / tile_rows, which needs no list and leaves few gaps.
  __device__ RowTile(const AttentionArgs& args, unsigned tile, unsigned head)
      : kv_head(static_cast<int>(head)) {
    const int tile_rows = Count / args.cache.heads.group();
    const DeviceSpan<SequenceRows> runs = args.batch.runs;
    const int further = static_cast<int>(tile) - runs.size;
    int index = further < 0 ? static_cast<int>(tile) : 0;
    for (int left = further < 0 ? 1 : runs.size; left > 1;) {  // a search in which each lane tries one run
      left = ceil_div(left, kWarp);
      const int tried = index + lane() * left;
      const bool is_before = tried < runs.size && runs[tried].first_row / tile_rows <= further;
      index += (__popc(__ballot_sync(kWholeWarp, is_before) | 1) - 1) * left;
    }
    run = runs[index];
    const int skipped = further < 0 ? 0 : (1 + further - run.first_row / tile_rows) * tile_rows;
    first_row = run.first_row + skipped;
    rows = min(run.rows - skipped, tile_rows);
  }

  __device__ Line line(const AttentionArgs& args, int index) const {
    const int group = args.cache.heads.group();
    if (index >= rows * group) return {};
    const int row = first_row + index / group;
    return Line::of(row, kv_head * group + index % group, Line::span_of(args, row));
  }

  // A walk over the keys that any of the lines sees.
  __device__ Walk<> walk(const AttentionArgs& args) const {
    int begin = INT_MAX;
    int end = 0;
#pragma unroll
    for (int first = 0; first < Count; first += kWarp) {
      const Line own = line(args, first + static_cast<int>(threadIdx.x % lesser(Count, kWarp + 0)));
      begin = min(begin, own.row < 0 ? INT_MAX : own.begin);
      end = max(end, own.end);
    }
    return {__reduce_min_sync(kWholeWarp, begin), __reduce_max_sync(kWholeWarp, end), args};
  }
};

// The work of the warp whose lines start at `first_line`.
template <int Width, int Own = Width>
struct WarpLines {
  const AttentionArgs& args;
  int count;  // the block's real lines from `first_line` on
  Line own[2];
  std::uint32_t queries[Width / 16][4];
  Partial<Width, Own> folded;

  template <int Count>
  __device__ WarpLines(const AttentionArgs& given, const RowTile<Count>& rows, int first_line)
      : args(given),
        count(rows.rows * args.cache.heads.group() - first_line),
        own{rows.line(args, first_line + static_cast<int>(threadIdx.x % kWarp / 4)),
            rows.line(args, first_line + static_cast<int>(threadIdx.x % kWarp / 4) + 8)} {
    const auto first_pair = [&](const Line& line) {
      const Bf16* query = args.queries.row<Bf16>(max(line.row, 0)) + line.head * Width;
      return hoisted(reinterpret_cast<const std::uint32_t*>(query) + threadIdx.x % 4);
    };
    const std::uint32_t* const pairs[] = {first_pair(own[0]), first_pair(own[1])};
    wait_for_earlier_kernels();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
#pragma unroll
      for (int i = 0; i < Width / 8; ++i)
        queries[i / 2][i % 2 * 2 + which] = own[which].row < 0 ? 0 : pairs[which][i * 4];
    }
  }

  // Attends to the far keys. use_tile(step, key, use) must call `use` with the tile that starts at `key`.
  // Returns the number of steps.
  template <bool Spread, class UseTile>
  __device__ int add_far(Walk<> walk, UseTile use_tile, ScoreBoard* board = nullptr) {
    Partial<Width, Own> segment;
    int step = 0;
    for (; walk.goes_on(); ++step, walk.advance()) {
      use_tile(step, walk.key, [&](KvTile<Width> tile) {
        segment.add_keys(queries, own, count, tile, walk.key, args.scale, board);
      });
      if (!walk.ends_segment()) continue;
      segment.end_segment();
      Spread ? segment.store(args, own, walk.segment) : folded.fold_in(segment);
      segment = {};
    }
    return step;
  }
};

}  // namespace forerun::cuda::far
