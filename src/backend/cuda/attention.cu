// The launcher of GQA, and its merge kernel, which attends to a row's near keys and merges the result with
// the partial results of its far keys.
#include <algorithm>

#include "backend/cuda/attention.cuh"
#include "backend/cuda/kv_tile.cuh"

namespace forerun::cuda {
namespace {

constexpr int kNearHeads = 8;
constexpr int kPartsAtOnce = 9;
// Up to this many rows per run, on average, attend_far() may take the near keys too.
constexpr int kMaxRowsToFinish = 8;

template <int Size>
struct alignas(sizeof(float) * Size) Elements {
  float at[Size];
};

// The near keys of one row, for up to kNearHeads query heads that share them.
template <int Width, bool InBytes>
struct Near {
  using Keys = Lines<kNearKeys, Width>;
  using Queries = Lines<kNearHeads, Width>;
  static constexpr int kPieces = Keys::kPieces;

  struct Shared {
    union {
      uint4 keys_and_queries[(Keys::kBytes + Queries::kBytes) / 16];
      Elements<Width / kWarp> mixed[kNearHeads][kWarp + 2];
    };
    uint4 values[Keys::kBytes / 16];
    float2 softmaxes[kNearHeads];
  };
  Shared& shared;

  __device__ Keys keys() const { return {shared_address(shared.keys_and_queries)}; }
  __device__ Queries queries() const { return {keys().base + Keys::kBytes}; }
  __device__ Keys values() const { return {shared_address(shared.values)}; }

  // Called by the whole block. Lane i passes the cell of key i, and each warp its own head's query.
  __device__ void fetch(KvLayer cache, int kv_head, int own_cell, const Bf16* query) const {
    if (lane() < kPieces)
      copy_async(queries().at(static_cast<int>(threadIdx.x / kWarp), lane()), query + 8 * lane(), true);
#pragma unroll 2
    for (int item = static_cast<int>(threadIdx.x); item < kNearKeys * kPieces;
         item += static_cast<int>(blockDim.x)) {
      const int key = item / kPieces;
      const int cell = __shfl_sync(kWholeWarp, own_cell, key);
      const int token = cell % kBlockTokens;
      const int piece = token * kPieces + item % kPieces;
      Bf16* const tiles[] = {cache.keys(cell / kBlockTokens, kv_head),
                             cache.values(cell / kBlockTokens, kv_head)};
      if constexpr (InBytes) {
        const auto load = [&](Bf16* tile) {
          return widen_piece(reinterpret_cast<const uint2*>(tile)[piece], cache.scales(tile)[token]);
        };
        const uint4 both[] = {load(tiles[0]), load(tiles[1])};
        keys().put(key, item % kPieces, both[0]);
        values().put(key, item % kPieces, both[1]);
      } else {
        copy_async(keys().at(key, item % kPieces), tiles[0] + 8 * piece, true);
        copy_async(values().at(key, item % kPieces), tiles[1] + 8 * piece, true);
      }
    }
    commit_copies();
  }

  // Called by one warp. The first of the mma's 16 lines are the heads; the other lines' results are dropped.
  __device__ void mix(int first_seen, float scale) const {
    float scores[2][4] = {};
#pragma unroll
    for (int element = 0; element < Width; element += 32) {
      const uint4 query =
          load_operands(queries().at(lane() % 8 % (blockDim.x / kWarp), element / 8 + lane() / 8));
      const auto step = [&](std::uint32_t low, std::uint32_t high, uint4 b) {
        mma(scores[0], {low, 0, high, 0}, b.x, b.y);
        mma(scores[1], {low, 0, high, 0}, b.z, b.w);
      };
      step(query.x, query.y, keys().as_keys(0, element));
      step(query.z, query.w, keys().as_keys(0, element + 16));
    }
    Softmax softmax;
    weigh_line<0>(softmax, scores, scale, [first_seen](int key) { return key >= first_seen; });
    softmax.total = warp_sum<4>(softmax.total);
    if (lane() % 4 == 0) shared.softmaxes[lane() / 4] = {softmax.top, softmax.total};
    std::uint32_t weights[4];
    pack_weights(scores, 0, weights);
    __syncwarp();
    auto* out = reinterpret_cast<float2*>(shared.mixed[lane() / 4]) + lane() % 4;
#pragma unroll
    for (int element = 0; element < Width; element += 16) {
      const uint4 b = values().as_values(0, element);
      float sums[2][4] = {};
      mma(sums[0], weights, b.x, b.y);
      mma(sums[1], weights, b.z, b.w);
      out[element / 2] = {sums[0][0], sums[0][1]};
      out[element / 2 + 4] = {sums[1][0], sums[1][1]};
    }
  }
};

// One head's result, of which each lane has Width / 32 elements.
template <int Width>
struct Mixture {
  using Own = Elements<Width / kWarp>;
  Softmax state;
  Own mixed{};

  __device__ void fold_in(Softmax softmax, const Own& values) {
    const Fold fold(state, softmax);
#pragma unroll
    for (int e = 0; e < Width / kWarp; ++e) mixed.at[e] = fold(mixed.at[e], values.at[e]);
  }

  // Folds in up to AtOnce partial results, whose loads are issued together. A missing part has weight 0.
  template <int AtOnce>
  __device__ void fold_parts(const AttentionArgs& args, std::int64_t first, int count) {
    const Softmax own = lane() < min(count, AtOnce) ? args.softmaxes[first + lane()] : Softmax{};
    Own values[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i)
      values[i] = i < count ? reinterpret_cast<const Own*>(args.values + (first + i) * Width)[lane()] : Own{};
#pragma unroll
    for (int i = 0; i < AtOnce; ++i)
      fold_in({__shfl_sync(kWholeWarp, own.top, i), __shfl_sync(kWholeWarp, own.total, i)}, values[i]);
  }
};

// Prefetches the near keys and values to the L2 cache; most were written in earlier rounds. Lanes 16 apart
// take the key and the value of one cell.
template <int Width>
__device__ void prefetch_near(const KvLayer& cache, int own_cell) {
  const int cell = __shfl_sync(kWholeWarp, own_cell, lane() % kNearKeys);
  const Bf16* line = cache.keys(cell / kBlockTokens, static_cast<int>(blockIdx.y)) +
                     lane() / kNearKeys * cache.tile_size() + cell % kBlockTokens * Width;
  if (threadIdx.x / kWarp < Width / 64) prefetch_line(line + threadIdx.x / kWarp * 64);
}

// The grid is (row, KV head, part of its query heads), with a warp for each query head.
template <int Width, bool InBytes>
__global__ void __launch_bounds__(kNearHeads* kWarp, Width > kMaxTiledHeadDim ? 2 : 4)
    merge_kernel(const __grid_constant__ AttentionArgs args) {
  constexpr int kOwn = Width / kWarp;
  __shared__ __align__(128) typename Near<Width, InBytes>::Shared shared;
  let_next_kernel_start();
  const KvLayer cache = args.cache;
  const int row = static_cast<int>(blockIdx.x);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const int group = cache.heads.group();
  const int in_group = static_cast<int>(blockIdx.z) * kNearHeads + warp;
  const int head = static_cast<int>(blockIdx.y) * group + min(in_group, group - 1);
  const NearKeys keys(args, row);
  if (keys.exist && !InBytes) prefetch_near<Width>(cache, keys.cell);
  wait_for_earlier_kernels();
  if (!keys.exist) return;

  const Near<Width, InBytes> near{shared};
  near.fetch(cache, static_cast<int>(blockIdx.y), keys.cell, args.queries.row<Bf16>(row) + head * Width);
  Mixture<Width> mixture;
  if (!args.spread && keys.end_part > 0) mixture.template fold_parts<1>(args, args.part(row, head, 0), 1);
  for (int part = keys.first_part; args.spread && part < keys.end_part; part += kPartsAtOnce)
    mixture.template fold_parts<kPartsAtOnce>(args, args.part(row, head, part), keys.end_part - part);
  await_copies<0>();
  __syncthreads();
  if (warp == 0) near.mix(keys.first_seen, args.scale);
  __syncthreads();
  mixture.fold_in({shared.softmaxes[warp].x, shared.softmaxes[warp].y}, shared.mixed[warp][lane()]);
  if (cache.sinks != nullptr) mixture.fold_in(sink_of(cache, head), {});

  const auto result = [&](int e) { return __fdividef(mixture.mixed.at[e], mixture.state.total); };
  Bf16* out = args.out.row<Bf16>(row) + head * cache.heads.head_dim + lane() * kOwn;
#pragma unroll
  for (int e = 0; e < kOwn; e += 2) {
    if (in_group < group && lane() * kOwn + e < cache.heads.head_dim)
      *reinterpret_cast<std::uint32_t*>(out + e) = pack_pair(result(e), result(e + 1));
  }
}

int max_segments(const AttentionSpace& space) { return segment_of(space.max_length - 1) + 1; }

// Whether the heads are too wide for KV tiles in shared memory.
bool is_large_head(const Stream& stream, Heads heads) {
  return heads.stride > kMaxTiledHeadDim &&
         (heads.stride != kHopperTiledHeadDim || heads.is_int8 || !stream.is_hopper());
}

// The most rows for split-KV. With more, the partial results would cost more than the split gains.
int max_spread_rows(Heads heads) { return heads.stride > kMaxTiledHeadDim ? 64 : 128; }

std::size_t max_parts(Heads heads, const AttentionSpace& space) {
  const int spread = lesser(space.max_rows, max_spread_rows(heads)) * max_segments(space);
  return std::size_t{1} * heads.queries * greater(space.max_rows, spread);
}

std::size_t fold_bytes(const Stream& stream, Heads heads) {
  const bool is_mla = heads.queries == 0;
  return is_mla || heads.stride > kMaxTiledHeadDim ? fold_scratch_bytes(stream) : 0;
}

int lines_in_tile(const Stream& stream, Heads heads, const Batch& batch) {
  const int lines = batch.rows.size * heads.group();
  if (is_large_head(stream, heads) || (heads.group() <= kFewLines && lines <= kFewLines * batch.runs.size))
    return kFewLines;
  const bool are_many = lines * heads.stride >= kWideLines * 128 * batch.runs.size;
  if (are_many && stream.is_hopper() && !heads.is_int8) return kWideLines;
  return heads.stride > kMaxTiledHeadDim ? kFewLines : kTileLines;
}

// The blocks per tile and KV head that it takes to fill the GPU.
int workers_wanted(const Stream& stream, const AttentionArgs& args, int lines) {
  const Heads heads = args.cache.heads;
  const int multiprocessors = stream.multiprocessors();
  if (lines == kWideLines)
    return multiprocessors / (ceil_div(args.batch.rows.size * heads.group(), kWideLines) * heads.kv);
  if (!is_large_head(stream, heads) && 10 * args.batch.runs.size * heads.kv >= 9 * multiprocessors) return 1;
  return ceil_div(2 * multiprocessors, row_tiles(args, lines) * heads.kv);
}

}  // namespace

std::size_t attention_scratch_bytes(const Stream& stream, Heads heads, const AttentionSpace& space) {
  return fold_bytes(stream, heads) +
         max_parts(heads, space) * (heads.stride * sizeof(float) + sizeof(Softmax));
}

void run(Stream& stream, const AttentionOp& op) {
  const auto& [queries, cache, batch, space, out] = op;
  const Heads heads = cache.heads;
  auto* values = reinterpret_cast<float*>(static_cast<char*>(space.scratch) + fold_bytes(stream, heads));
  AttentionArgs args{.queries = queries,
                     .cache = cache,
                     .batch = batch,
                     .out = out,
                     .scale = kLog2E / std::sqrt(static_cast<float>(heads.head_dim)),
                     .softmaxes = reinterpret_cast<Softmax*>(values + max_parts(heads, space) * heads.stride),
                     .values = values,
                     .folds = static_cast<float4*>(space.scratch)};
  const int lines = lines_in_tile(stream, heads, batch);
  const int workers = batch.rows.size <= max_spread_rows(heads)
                          ? std::clamp(workers_wanted(stream, args, lines), 1, max_segments(space))
                          : 1;
  args.spread = workers > 1;
  args.parts = args.spread ? max_segments(space) : 1;
  if (is_large_head(stream, heads)) return attend_large_head(stream, args, workers);
  // Trees have other near keys in every row, which the merge kernel fetches faster.
  const bool is_mostly_prefill = 2 * batch.prefill_rows > batch.rows.size;
  args.finishes =
      !args.spread && !heads.is_int8 &&
      (lines == kWideLines ? is_mostly_prefill : batch.rows.size <= kMaxRowsToFinish * batch.runs.size);
  lines == kWideLines ? attend_wide(stream, args, workers) : attend_far(stream, args, lines, workers);
  if (args.finishes) return;

  const Launch shape{dim3(batch.rows.size, heads.kv, ceil_div(heads.group(), kNearHeads)),
                     lesser(heads.group(), kNearHeads) * kWarp};
  with_cache_shape(
      heads, [&]<int Width, bool InBytes> { stream.launch<merge_kernel<Width, InBytes>>(shape, args); });
}

}  // namespace forerun::cuda
