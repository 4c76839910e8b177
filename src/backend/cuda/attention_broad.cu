// Attention with heads that are too wide for the tensor cores' tiles. A block has one head of one row. Its
// warps take the keys in turn, by position, and their softmaxes fold in order.
#include "backend/cuda/attention.cuh"

namespace forerun::cuda {
namespace {

constexpr int kBroadWarps = 16;
constexpr int kKeysAtOnce = 4;
constexpr int kBroadPairs = kWidestHead / (2 * kWarp);  // of a lane

// Elements `element` and the next of a key or a value.
__device__ float2 cached_pair(const KvLayer& cache, Bf16* tile, int token, int element) {
  const int at = token * cache.heads.stride + element;
  if (!cache.heads.in_bytes) {
    const std::uint32_t pair = *reinterpret_cast<const std::uint32_t*>(tile + at);
    return {float_from_bits(pair << 16), float_from_bits(pair & 0xffff0000U)};
  }
  const float scale = cache.scales(tile)[token];
  return {scale * KvLayer::codes(tile)[at], scale * KvLayer::codes(tile)[at + 1]};
}

__global__ void __launch_bounds__(kBroadWarps* kWarp)
    broad_kernel(const __grid_constant__ AttentionArgs args) {
  __shared__ float2 softmaxes[kBroadWarps];
  __shared__ float2 mixes[kBroadWarps][kWidestHead / 2];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const KvLayer& cache = args.cache;
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const Row info = args.batch.rows[row];
  if (info.run < 0) return;
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kBroadPairs; ++i) {
      if (i * 2 * kWarp < cache.heads.stride)
        visit(i, 2 * (i * kWarp + static_cast<int>(threadIdx.x % kWarp)));
    }
  };

  float2 query[kBroadPairs] = {};
  const Bf16* own_query = args.queries.row<Bf16>(row) + head * cache.heads.stride;
  for_each_pair([&](int i, int at) { query[i] = {to_float(own_query[at]), to_float(own_query[at + 1])}; });
  const int begin = cache.first_key(info.window_end());
  Softmax state;
  float2 mixed[kBroadPairs] = {};
  for (int first = begin + warp * kKeysAtOnce; first <= info.position; first += kBroadWarps * kKeysAtOnce) {
    int cells[kKeysAtOnce];
    float scores[kKeysAtOnce] = {};
#pragma unroll
    for (int k = 0; k < kKeysAtOnce; ++k) {
      cells[k] = cell_at(args.batch, row, min(first + k, info.position));
      Bf16* tile = cache.keys(cells[k] / kBlockTokens, head / cache.heads.group());
      for_each_pair([&](int i, int at) {
        const float2 key = cached_pair(cache, tile, cells[k] % kBlockTokens, at);
        scores[k] = fmaf(query[i].y, key.y, fmaf(query[i].x, key.x, scores[k]));
      });
    }
#pragma unroll
    for (int k = 0; k < kKeysAtOnce; ++k) {
      const float score = warp_sum(scores[k]) * args.scale;
      const Fold fold(state, first + k <= info.position ? Softmax{score, 1} : Softmax{});
      Bf16* tile = cache.values(cells[k] / kBlockTokens, head / cache.heads.group());
      for_each_pair([&](int i, int at) {
        const float2 value = cached_pair(cache, tile, cells[k] % kBlockTokens, at);
        mixed[i] = {fold(mixed[i].x, value.x), fold(mixed[i].y, value.y)};
      });
    }
  }
  softmaxes[warp] = {state.top, state.total};
  for_each_pair([&](int i, int at) { mixes[warp][at / 2] = mixed[i]; });
  __syncthreads();

  const int pair = static_cast<int>(threadIdx.x);
  if (2 * pair >= cache.heads.width) return;
  Softmax all = sink_of(cache, head);
  float2 sum{};
  for (int part = 0; part < kBroadWarps; ++part) {
    const Fold fold(all, {softmaxes[part].x, softmaxes[part].y});
    sum = {fold(sum.x, mixes[part][pair].x), fold(sum.y, mixes[part][pair].y)};
  }
  reinterpret_cast<std::uint32_t*>(args.out.row<Bf16>(row) + head * cache.heads.width)[pair] =
      pack_pair(sum.x / all.total, sum.y / all.total);
}

}  // namespace

void attend_broad(Stream& stream, const AttentionArgs& args) {
  stream.launch<broad_kernel>({dim3(args.batch.rows.size, args.cache.heads.queries), kBroadWarps * kWarp},
                              args);
}

}  // namespace forerun::cuda
