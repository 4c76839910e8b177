// The far keys, on tensor cores. All rows of a run share them, each up to its own end, so a tree needs no
// mask.
#include "backend/cuda/attention.cuh"

namespace forerun::cuda {
namespace {

constexpr int kThreads = kTileLines / 16 * kWarp;  // a warp has 16 lines, and a thread two of them

// kTileKeys keys and as many values in shared memory, as [key][element] in swizzled pieces of 8 elements.
template <int Width>
struct KvTile {
  static constexpr int kPieces = Width / 8;
  static constexpr int kHalfBytes = kTileKeys * Width * sizeof(Bf16);
  static constexpr int kBytes = 2 * kHalfBytes;

  std::uint32_t base;

  __device__ std::uint32_t at(int key, int piece) const {
    return base + (key * kPieces + (piece ^ key % 8)) * 16;
  }

  // Keys from `end` on arrive as zeros: their cells may hold anything, and 0 times that must be 0.
  __device__ void fetch(KvLayer cache, DeviceSpan<int> blocks, int first, int end) const {
#pragma unroll
    for (int block = 0; block < kTileKeys / kBlockTokens; ++block) {
      const int start = first + block * kBlockTokens;
      const Bf16* keys =
          cache.keys(start < end ? blocks[start / kBlockTokens] : 0, static_cast<int>(blockIdx.y));
#pragma unroll
      for (int i = 0; i < kBlockTokens * kPieces / kThreads; ++i) {
        const int item = i * kThreads + static_cast<int>(threadIdx.x);
        const std::uint32_t to = at(block * kBlockTokens + item / kPieces, item % kPieces);
        copy_async(to, keys + item * 8, start + item / kPieces < end);
        copy_async(to + kHalfBytes, keys + kBlockTokens * Width + item * 8, start + item / kPieces < end);
      }
    }
  }

  // The second operands for 16 keys and 16 elements: words x and y serve the first 8 keys, z and w the rest.
  __device__ uint4 keys(int key, int element) const {
    const int lane = threadIdx.x % kWarp;
    return load_operands(at(key + lane % 8 + lane / 16 * 8, element / 8 + lane / 8 % 2));
  }

  __device__ uint4 values(int key, int element) const {
    const int lane = threadIdx.x % kWarp;
    return load_transposed(at(key + lane % 16, element / 8 + lane / 16) + kHalfBytes);
  }
};

// One query head of one row, and the far keys that it sees. The range is empty for a line that pads a tile.
struct Line {
  int row = -1;
  int head = 0;
  int begin = 0;
  int end = 0;
};

template <int Width>
struct Partial : RunningMix<Width> {
  using RunningMix<Width>::softmax;
  using RunningMix<Width>::values;

  __device__ void add_keys(const std::uint32_t (&queries)[Width / 16][4], const Line (&lines)[2],
                           KvTile<Width> tile, int first_key, float scale) {
    float scores[kTileKeys / 8][4] = {};
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16) {
        const uint4 b = tile.keys(key, step * 16);
        mma(scores[key / 8], queries[step], b.x, b.y);
        mma(scores[key / 8 + 1], queries[step], b.z, b.w);
      }
    }
    const auto seen_by = [first_key](const Line& line) {
      return
          [first_key, &line](int key) { return first_key + key >= line.begin && first_key + key < line.end; };
    };
    this->template weigh<0>(scores, scale, seen_by(lines[0]));
    this->template weigh<1>(scores, scale, seen_by(lines[1]));
    this->mix(scores, Width, [tile](int key, int element) { return tile.values(key, element); });
  }

  __device__ void fold_in(const Partial& next) {
    const Fold folds[2] = {{softmax[0], next.softmax[0]}, {softmax[1], next.softmax[1]}};
#pragma unroll
    for (int i = 0; i < Width / 2; ++i)
      values[i / 4][i % 4] = folds[i % 4 / 2](values[i / 4][i % 4], next.values[i / 4][i % 4]);
  }

  __device__ void store(const AttentionArgs& args, const Line (&lines)[2], int index) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (lines[which].row < 0) continue;
      const std::int64_t part = args.part(lines[which].row, lines[which].head, index);
      if (threadIdx.x % 4 == 0) args.softmaxes[part] = softmax[which];
      auto* out = reinterpret_cast<float2*>(args.values + part * Width) + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < Width / 8; ++i) out[i * 4] = {values[i][2 * which], values[i][2 * which + 1]};
    }
  }
};

// The rows of one block.
struct RowTile {
  Run run;
  int first_row;
  int rows;

  // Run i's tiles are numbered from first_row / tile_rows + i, which needs no list and leaves few gaps.
  __device__ explicit RowTile(const AttentionArgs& args) {
    const int tile_rows = kTileLines / args.cache.heads.group();
    const DeviceSpan<Run> runs = args.batch.runs;
    const auto first_tile = [&](int i) { return runs[i].first_row / tile_rows + i; };
    const int index = find_run(runs.size, static_cast<int>(blockIdx.x), first_tile);
    run = runs[index];
    const int skipped = (static_cast<int>(blockIdx.x) - first_tile(index)) * tile_rows;
    first_row = run.first_row + skipped;
    rows = min(run.rows - skipped, tile_rows);
  }

  __device__ Line line(const AttentionArgs& args, int index) const {
    const int group = args.cache.heads.group();
    if (index >= rows * group) return {};
    const int row = first_row + index / group;
    const Row info = args.batch.rows[row];
    return {row, static_cast<int>(blockIdx.y) * group + index % group,
            args.cache.first_key(info.window_end()), far_end(info.position)};
  }

  // The keys that any of the lines sees.
  __device__ Line all_lines(const AttentionArgs& args) const {
    const Line a = line(args, static_cast<int>(threadIdx.x % kWarp));
    const Line b = line(args, static_cast<int>(threadIdx.x % kWarp) + kWarp);
    const int begin = min(a.row < 0 ? INT_MAX : a.begin, b.row < 0 ? INT_MAX : b.begin);
    return {.begin = __reduce_min_sync(kWholeWarp, begin),
            .end = __reduce_max_sync(kWholeWarp, max(a.end, b.end))};
  }
};

template <int Width>
__device__ void load_queries(const AttentionArgs& args, const Line (&lines)[2],
                             std::uint32_t (&queries)[Width / 16][4]) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const Line& line = lines[which];
    const auto* pairs =
        reinterpret_cast<const std::uint32_t*>(args.queries.row<Bf16>(max(line.row, 0)) + line.head * Width);
#pragma unroll
    for (int i = 0; i < Width / 8; ++i)
      queries[i / 2][i % 2 * 2 + which] = line.row < 0 ? 0 : pairs[i * 4 + threadIdx.x % 4];
  }
}

// The grid is (row tile, KV head, worker).
template <int Width, bool Spread>
__global__ void __launch_bounds__(kThreads) far_kernel(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(128) unsigned char memory[];
  let_next_kernel_start();
  const RowTile rows(args);
  const Line all = rows.all_lines(args);
  // A block goes through its segments tile by tile, and skips those of the other workers.
  const auto next_key = [](int key) {
    const int segment = segment_of(key);
    return segment_of(key + kTileKeys) == segment ? key + kTileKeys
                                                  : segment_start(segment + static_cast<int>(gridDim.z));
  };
  int key = all.end;
  if (all.begin < all.end) {
    key = max(all.begin / kTileKeys * kTileKeys,
              segment_start(segment_of(all.begin) + static_cast<int>(blockIdx.z)));
  }
  if (key >= all.end) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_earlier_kernels();
    return;
  }

  const auto tile_at = [&](int step) {
    return KvTile<Width>{shared_address(memory) + step % 2 * KvTile<Width>::kBytes};
  };
  const auto fetch = [&](int step, int first) {
    if (first < all.end) tile_at(step).fetch(args.cache, args.batch.blocks[rows.run.slot], first, all.end);
    commit_copies();
  };
  if (all.end > rows.run.cached) wait_for_earlier_kernels();  // else earlier rounds wrote all these keys
  fetch(0, key);
  fetch(1, next_key(key));
  const int first_line = static_cast<int>(threadIdx.x / kWarp) * 16;
  const bool has_lines = first_line < rows.rows * args.cache.heads.group();
  const int own_line = first_line + static_cast<int>(threadIdx.x % kWarp / 4);
  const Line lines[2] = {rows.line(args, own_line), rows.line(args, own_line + 8)};
  wait_for_earlier_kernels();
  std::uint32_t queries[Width / 16][4];
  load_queries<Width>(args, lines, queries);

  Partial<Width> segment;
  Partial<Width> folded;
  for (int step = 0; key < all.end; ++step) {
    const int next = next_key(key);
    await_copies<1>();
    __syncthreads();
    if (has_lines) segment.add_keys(queries, lines, tile_at(step), key, args.scale);
    __syncthreads();
    fetch(step, next_key(next));
    if (next >= all.end || segment_of(next) != segment_of(key)) {
      segment.end_segment();
      Spread ? segment.store(args, lines, segment_of(key)) : folded.fold_in(segment);
      segment = {};
    }
    key = next;
  }
  if (!Spread) folded.store(args, lines, 0);
}

template <int Width>
void launch(Stream& stream, const AttentionArgs& args, int workers) {
  const Launch shape{.grid = dim3(row_tiles(args), args.cache.heads.kv, workers),
                     .threads = kThreads,
                     .shared_bytes = 2 * KvTile<Width>::kBytes};
  args.spread ? stream.launch<far_kernel<Width, true>>(shape, args)
              : stream.launch<far_kernel<Width, false>>(shape, args);
}

}  // namespace

void attend_far(Stream& stream, const AttentionArgs& args, int workers) {
  args.cache.heads.stride == 64 ? launch<64>(stream, args, workers) : launch<128>(stream, args, workers);
}

}  // namespace forerun::cuda
