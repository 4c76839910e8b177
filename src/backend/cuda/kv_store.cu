// Kernels that write to the KV cache: RopeAndStoreKvOp and MoveKvOp.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/hoisting.cuh"

namespace forerun::cuda {
namespace {

constexpr int kStoreWarps = 4;

struct StoreArgs {
  Matrix projected;
  Rotary rotary;
  KvLayer cache;
  DeviceSpan<Row> rows;
  Matrix queries;
  int row_blocks;
};

// A warp takes some heads of a row's queries, or of its keys, or of its values.
template <bool InBytes, int PairsPerLane, int HeadsPerWarp>
__global__ void __launch_bounds__(kStoreWarps* kWarp)
    rope_and_store_kv_kernel(const __grid_constant__ StoreArgs args) {
  let_next_kernel_start();
  const Heads heads = args.cache.heads;
  const int row = row_from_end() / args.row_blocks;
  const int first =
      (row_from_end() % args.row_blocks * kStoreWarps + static_cast<int>(threadIdx.x / kWarp)) * HeadsPerWarp;
  const int half = heads.head_dim / 2;
  const int cell = args.rows[row].cell;
  const bool is_query = first < heads.queries;
  const bool is_value = first >= heads.queries + heads.kv;
  const Norm norm = is_query   ? args.rotary.query_norm
                    : is_value ? args.rotary.value_norm
                               : args.rotary.key_norm;
  const auto load = [&](const float* from, int i, float otherwise) {
    const int pair = i * kWarp + lane();
    return from != nullptr && pair < half ? float2{from[pair], from[half + pair]}
                                          : float2{otherwise, otherwise};
  };
  float2 rotation[PairsPerLane];
  float2 scale[PairsPerLane];
#pragma unroll
  for (int i = 0; i < PairsPerLane; ++i) {
    rotation[i] = is_value ? float2{1, 0} : load(args.rotary.rotations.row<float>(row), i, 0);
    scale[i] = load(norm.scale, i, 1);
  }
  const int token = cell % kBlockTokens;
  Bf16* tile = args.cache.keys(cell / kBlockTokens, first - heads.queries - (is_value ? heads.kv : 0)) +
               (is_value ? args.cache.tile_size() : 0);
  Bf16* out =
      hoisted(is_query ? args.queries.row<Bf16>(row) + first * heads.stride : tile + token * heads.stride);
  const float* in = hoisted(args.projected.row<float>(row) + first * heads.head_dim);
  wait_for_earlier_kernels();
  if (cell < 0 || first >= heads.queries + 2 * heads.kv) return;

  // Without a branch, the loads are in flight together.
  float2 all[HeadsPerWarp][PairsPerLane];
#pragma unroll
  for (int i = 0; i < HeadsPerWarp * PairsPerLane; ++i) {
    const int pair = min(i % PairsPerLane * kWarp + lane(), half - 1);
    const float* head = in + i / PairsPerLane * heads.head_dim;
    all[i / PairsPerLane][i % PairsPerLane] = {head[pair], head[half + pair]};
  }
#pragma unroll
  for (float2(&x)[PairsPerLane] : all) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < PairsPerLane; ++i)
      squares += i * kWarp + threadIdx.x % kWarp < half ? x[i].x * x[i].x + x[i].y * x[i].y : 0;
    const float factor =
        norm.scale == nullptr
            ? 1
            : rsqrtf(__fdividef(warp_sum(squares), static_cast<float>(heads.head_dim)) + norm.epsilon);
    float largest = 0;
#pragma unroll
    for (int i = 0; i < PairsPerLane; ++i) {
      const float a = x[i].x * factor * scale[i].x;
      const float b = x[i].y * factor * scale[i].y;
      x[i] = {a * rotation[i].x - b * rotation[i].y, b * rotation[i].x + a * rotation[i].y};
      if (i * kWarp + threadIdx.x % kWarp < half)
        largest = fmaxf(largest, fmaxf(fabsf(x[i].x), fabsf(x[i].y)));
    }
    const auto store = [&](auto* to, auto convert) {
#pragma unroll
      for (int i = 0; i < PairsPerLane; ++i) {
        const int pair = i * kWarp + lane();
        if (pair >= half) break;
        to[pair] = convert(x[i].x);
        to[half + pair] = convert(x[i].y);
      }
    };
    if (is_query || !InBytes) {
      store(out, [](float value) { return Bf16{static_cast<std::uint16_t>(pack_pair(value, 0))}; });
    } else {
      const KvScale rounding(warp_max(largest));
      if (threadIdx.x % kWarp == 0) args.cache.scales(tile)[token] = rounding.scale;
      store(KvLayer::codes(tile) + token * heads.stride, [&](float value) { return rounding.code(value); });
    }
    tile += 2 * args.cache.tile_size();
    out += is_query ? heads.stride : 2 * args.cache.tile_size();
  }
}

struct Place {
  uint4* piece;
  float* scale;
};

// A block for each run and layer. A thread moves its 16 bytes of every cell.
__global__ void move_kernel(MoveKvOp args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const Outcome& outcome = args.outcomes[static_cast<int>(blockIdx.x)];
  if (outcome.count < 2 || outcome.path[outcome.count - 1] == outcome.count - 1) return;
  const SequenceRows run = args.batch.runs[static_cast<int>(blockIdx.x)];
  const KvLayer layer = args.cache.layer(static_cast<int>(blockIdx.y));
  const int pieces = layer.heads.stride / (layer.heads.is_int8 ? 16 : 8);
  for (int item = static_cast<int>(threadIdx.x); item < 2 * layer.heads.kv * pieces;
       item += static_cast<int>(blockDim.x)) {
    const auto place_of = [&](int cell) {
      Bf16* tile = layer.keys(cell / kBlockTokens, 0) + item / pieces * layer.tile_size();
      return Place{reinterpret_cast<uint4*>(tile) + cell % kBlockTokens * pieces + item % pieces,
                   layer.scales(tile) + cell % kBlockTokens};
    };
    args.shard.for_each_cell_move(args.batch, run, outcome, [&](int from_cell, int to_cell) {
      const Place from = place_of(from_cell);
      const Place to = place_of(to_cell);
      *to.piece = *from.piece;
      if (layer.heads.is_int8 && item % pieces == 0) *to.scale = *from.scale;
    });
  }
}

}  // namespace

void run(Stream& stream, const RopeAndStoreKvOp& op) {
  const Heads heads = op.cache.heads;
  const auto launch = [&]<int Pairs, int PerWarp> {
    const StoreArgs args{op.projected, op.rotary,
                         op.cache,     op.batch.rows,
                         op.queries,   ceil_div(heads.queries + 2 * heads.kv, kStoreWarps * PerWarp)};
    const Launch shape{dim3(op.batch.rows.size * args.row_blocks), kStoreWarps * kWarp};
    heads.is_int8 ? stream.launch<rope_and_store_kv_kernel<true, Pairs, PerWarp>>(shape, args)
                  : stream.launch<rope_and_store_kv_kernel<false, Pairs, PerWarp>>(shape, args);
  };
  constexpr int kPairs = kMaxTiledHeadDim / (2 * kWarp);
  // With many rows, one small head for each warp would keep too few loads in flight.
  const bool takes_four = op.batch.rows.size >= 256 && heads.queries % 4 == 0 && heads.kv % 4 == 0;
  heads.head_dim > kMaxTiledHeadDim ? launch.operator()<kMaxHeadDim / (2 * kWarp), 1>()
  : takes_four                      ? launch.operator()<kPairs, 4>()
                                    : launch.operator()<kPairs, 1>();
}

void run(Stream& stream, const MoveKvOp& op) {
  stream.launch<move_kernel>({dim3(op.batch.runs.size, op.cache.layers), 256, Part::kBookkeeping}, op);
}

}  // namespace forerun::cuda
