// The two kernels that merge a row's partial results in GQA. One of them also attends to the row's near keys.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/hoisting.cuh"
#include "backend/cuda/kv_tile.cuh"

namespace forerun::cuda {
namespace {

constexpr int kNearHeads = 8;
constexpr int kFoldHeads = 4;
constexpr int kPartsAtOnce = 9;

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

  // A head's partial results from some part on, and this lane's elements of them.
  struct Parts {
    const Softmax* softmaxes;
    const Own* values;

    __device__ static Parts at(const AttentionArgs& args, std::int64_t part) {
      return {hoisted(args.softmaxes + part),
              hoisted(reinterpret_cast<const Own*>(args.values + part * Width) + lane())};
    }
    __device__ Parts operator+(int parts) const { return {softmaxes + parts, values + parts * kWarp}; }
  };

  Softmax state;
  Own mixed{};

  __device__ void fold_in(Softmax softmax, const Own& values) {
    const Fold fold(state, softmax);
#pragma unroll
    for (int e = 0; e < Width / kWarp; ++e) mixed.at[e] = fold(mixed.at[e], values.at[e]);
  }

  // Folds in up to AtOnce partial results, whose loads are issued together. A missing part has weight 0.
  template <int AtOnce>
  __device__ void fold_parts(Parts parts, int count) {
    const Softmax own = lane() < min(count, AtOnce) ? parts.softmaxes[lane()] : Softmax{};
    Own values[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) values[i] = i < count ? parts.values[i * kWarp] : Own{};
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      if (i % 4 == 1 && i >= count) break;
      fold_in({__shfl_sync(kWholeWarp, own.top, i), __shfl_sync(kWholeWarp, own.total, i)}, values[i]);
    }
  }

  __device__ static Bf16* target(const AttentionArgs& args, int row, int head) {
    return hoisted(args.out.row<Bf16>(row) + head * args.cache.heads.head_dim + lane() * (Width / kWarp));
  }

  __device__ void write(const AttentionArgs& args, int head, Bf16* out) {
    const KvLayer& cache = args.cache;
    if (cache.sinks != nullptr) fold_in(sink_of(cache, head), {});
    if (lane() == 0) args.write_log_sum(static_cast<int>(blockIdx.x), head, state);
    const auto result = [&](int e) { return __fdividef(mixed.at[e], state.total); };
    const int first = lane() * (Width / kWarp);
#pragma unroll
    for (int e = 0; e < Width / kWarp; e += 2) {
      if (first + e < cache.heads.head_dim)
        *reinterpret_cast<std::uint32_t*>(out + e) = pack_pair(result(e), result(e + 1));
    }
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
  const auto parts = Mixture<Width>::Parts::at(args, args.part(row, head, 0));
  if (!args.spread && keys.end_part > 0) mixture.template fold_parts<1>(parts, 1);
  for (int part = keys.first_part; args.spread && part < keys.end_part; part += kPartsAtOnce)
    mixture.template fold_parts<kPartsAtOnce>(parts + part, keys.end_part - part);
  await_copies<0>();
  __syncthreads();
  if (warp == 0) near.mix(keys.first_seen, args.scale);
  __syncthreads();
  mixture.fold_in({shared.softmaxes[warp].x, shared.softmaxes[warp].y}, shared.mixed[warp][lane()]);
  if (in_group < group) mixture.write(args, head, mixture.target(args, row, head));
}

// Merges the parts when the far kernel has also computed the near keys. The grid is (row, part of the heads),
// with a warp for each head.
template <int Width>
__global__ void __launch_bounds__(kFoldHeads* kWarp) fold_kernel(const __grid_constant__ AttentionArgs args) {
  constexpr int kAtOnce = Width > kMaxTiledHeadDim ? kPartsAtOnce : 13;
  let_next_kernel_start();
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y * kFoldHeads + threadIdx.x / kWarp);
  const NearKeys keys(args, row);
  Mixture<Width> mixture;
  const auto far = Mixture<Width>::Parts::at(args, args.part(row, head, keys.first_part));
  const auto near = Mixture<Width>::Parts::at(args, args.part(row, head, args.parts - 1));
  Bf16* out = mixture.target(args, row, head);
  const int count = keys.end_part - keys.first_part;
  wait_for_earlier_kernels();
  if (!keys.exist || head >= args.cache.heads.queries) return;
  const Softmax near_softmax = *near.softmaxes;
  const auto near_values = *near.values;
  for (int part = 0; part < count; part += kAtOnce)
    mixture.template fold_parts<kAtOnce>(far + part, count - part);
  mixture.fold_in(near_softmax, near_values);
  mixture.write(args, head, out);
}

}  // namespace

void merge_parts(Stream& stream, const AttentionArgs& args) {
  const Heads heads = args.cache.heads;
  if (args.near_blocks > 0) {
    const Launch shape{dim3(args.batch.rows.size, ceil_div(heads.queries, kFoldHeads)), kFoldHeads * kWarp};
    return with_cache_shape(heads, [&]<int Width, bool> { stream.launch<fold_kernel<Width>>(shape, args); });
  }

  const Launch shape{dim3(args.batch.rows.size, heads.kv, ceil_div(heads.group(), kNearHeads)),
                     lesser(heads.group(), kNearHeads) * kWarp};
  with_cache_shape(
      heads, [&]<int Width, bool InBytes> { stream.launch<merge_kernel<Width, InBytes>>(shape, args); });
}

}  // namespace forerun::cuda
