// Attention's schedule, and its second part: a row's near keys, merged with the partial results of its far
// ones.
#include "backend/cuda/attention.cuh"

namespace forerun::cuda {
namespace {

constexpr int kHeadsPerBlock = 4;
constexpr int kMaxSpreadRows = 128;  // beyond, the partial results would cost more than spreading gains
constexpr int kPartsAtOnce = 8;

template <class T, int Size>
struct alignas(sizeof(T) * Size) Vector {
  T at[Size];
};

__device__ float dot_pairs(std::uint32_t a, std::uint32_t b, float sum) {
  return fmaf(second_of(a), second_of(b), fmaf(first_of(a), first_of(b), sum));
}

// A warp for each row and query head. Two lanes share a near key's score, and each lane has Width / 32
// elements of the result. The kernel is a chain of memory latencies, so every load goes out before the first
// use.
template <int Width>
__global__ void __launch_bounds__(kHeadsPerBlock* kWarp)
    merge_kernel(const __grid_constant__ AttentionArgs args) {
  constexpr int kOwn = Width / kWarp;
  let_next_kernel_start();
  const KvLayer cache = args.cache;
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y * kHeadsPerBlock + threadIdx.x / kWarp);
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const Row info = args.batch.rows[row];
  const int begin = cache.first_key(info.window_end());
  const int end = far_end(info.position);
  const bool visible = info.position - kNearKeys + 1 + lane / 2 >= begin;
  const int cell = args.batch.near_cells[row][visible ? lane / 2 : kNearKeys - 1];
  wait_for_earlier_kernels();
  if (info.run < 0 || head >= cache.heads.queries) return;

  const auto key_at = [&](int at) {
    return cache.keys(at / kBlockTokens, head / cache.heads.group()) + at % kBlockTokens * Width;
  };
  uint4 query[Width / 16];
  uint4 key[Width / 16];
  Vector<std::uint32_t, kOwn / 2> near_values[kNearKeys];
#pragma unroll
  for (int i = 0; i < Width / 16; ++i) {
    query[i] = reinterpret_cast<const uint4*>(args.queries.row<Bf16>(row) + head * Width)[2 * i + lane % 2];
    key[i] = reinterpret_cast<const uint4*>(key_at(cell))[2 * i + lane % 2];
  }
#pragma unroll
  for (int j = 0; j < kNearKeys; ++j) {
    const Bf16* value = key_at(__shfl_sync(kWholeWarp, cell, 2 * j)) + kBlockTokens * Width;
    near_values[j] = reinterpret_cast<const Vector<std::uint32_t, kOwn / 2>*>(value)[lane];
  }

  Softmax state;
  float mixed[kOwn] = {};
  const int last_part = begin >= end ? -1 : args.spread ? segment_of(end - 1) : 0;
  for (int first = args.spread ? segment_of(begin) : 0; first <= last_part; first += kPartsAtOnce) {
    Softmax softmaxes[kPartsAtOnce];
    Vector<float, kOwn> values[kPartsAtOnce];
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (first + i > last_part) break;
      const std::int64_t part = args.part(row, head, first + i);
      softmaxes[i] = args.softmaxes[part];
      values[i] = reinterpret_cast<const Vector<float, kOwn>*>(args.values + part * Width)[lane];
    }
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (first + i > last_part) break;
      const Fold fold(state, softmaxes[i]);
#pragma unroll
      for (int e = 0; e < kOwn; ++e) mixed[e] = fold(mixed[e], values[i].at[e]);
    }
  }

  float4 dots{};
#pragma unroll
  for (int i = 0; i < Width / 16; ++i) {
    dots = {dot_pairs(query[i].x, key[i].x, dots.x), dot_pairs(query[i].y, key[i].y, dots.y),
            dot_pairs(query[i].z, key[i].z, dots.z), dot_pairs(query[i].w, key[i].w, dots.w)};
  }
  const float dot = warp_sum<2>((dots.x + dots.y) + (dots.z + dots.w));
  const float score = visible ? dot * args.scale : -INFINITY;
  Softmax near{warp_max(score), 0};
  const float own_weight = exp2_fast(score - near.top);
  float near_mixed[kOwn] = {};
#pragma unroll
  for (int j = 0; j < kNearKeys; ++j) {
    const float weight = __shfl_sync(kWholeWarp, own_weight, 2 * j);
    near.total += weight;
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const std::uint32_t pair = near_values[j].at[e / 2];
      near_mixed[e] = fmaf(weight, e % 2 == 0 ? first_of(pair) : second_of(pair), near_mixed[e]);
    }
  }

  const Fold fold(state, near);
  const auto result = [&](int e) { return __fdividef(fold(mixed[e], near_mixed[e]), state.total); };
  Bf16* out = args.out.row<Bf16>(row) + head * cache.heads.width + lane * kOwn;
#pragma unroll
  for (int e = 0; e < kOwn; e += 2) {
    if (lane * kOwn + e < cache.heads.width)
      *reinterpret_cast<std::uint32_t*>(out + e) = pack_pair(result(e), result(e + 1));
  }
}

int max_segments(const AttentionSpace& space) { return segment_of(space.max_length - 1) + 1; }

std::size_t max_parts(Heads heads, const AttentionSpace& space) {
  const int spread = lesser(space.max_rows, kMaxSpreadRows) * max_segments(space);
  return std::size_t{1} * heads.queries * greater(space.max_rows, spread);
}

}  // namespace

std::size_t attention_scratch_bytes(Heads heads, const AttentionSpace& space) {
  return max_parts(heads, space) * (heads.stride * sizeof(float) + sizeof(Softmax));
}

void attend(Stream& stream, Matrix queries, KvLayer cache, const Batch& batch, const AttentionSpace& space,
            Matrix out) {
  const Heads heads = cache.heads;
  auto* values = static_cast<float*>(space.scratch);
  AttentionArgs args{.queries = queries,
                     .cache = cache,
                     .batch = batch,
                     .out = out,
                     .scale = kLog2E / std::sqrt(static_cast<float>(heads.width)),
                     .softmaxes = reinterpret_cast<Softmax*>(values + max_parts(heads, space) * heads.stride),
                     .values = values};
  const int wanted = ceil_div(2 * stream.multiprocessors(), row_tiles(args) * heads.kv);
  const int workers = batch.rows.size <= kMaxSpreadRows ? lesser(wanted, max_segments(space)) : 1;
  args.spread = workers > 1;
  args.parts = args.spread ? max_segments(space) : 1;
  attend_far(stream, args, workers);

  const Launch shape{dim3(batch.rows.size, ceil_div(heads.queries, kHeadsPerBlock)), kHeadsPerBlock * kWarp};
  heads.stride == 64 ? stream.launch<merge_kernel<64>>(shape, args)
                     : stream.launch<merge_kernel<128>>(shape, args);
}

}  // namespace forerun::cuda
