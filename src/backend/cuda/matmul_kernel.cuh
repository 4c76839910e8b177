// The weights are the tensor cores' tall operand and the rows their narrow one, so 8 rows waste nothing.
//
// A product's inputs are cut into segments, fixed by the weight's shape. Each is summed from zero, and they
// are added left to right. The few-row schedule spreads them over a cluster, so that even a small weight
// keeps every multiprocessor reading. The wide schedule takes them in turn with a second accumulator. The
// bits are the same.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/row_tiles.cuh"

namespace forerun::cuda::tiled {

constexpr int kMaxSegments = 8;  // the largest portable cluster
constexpr int kMaxStages = 8;
constexpr int kConsumerWarps = 8;  // two warpgroups, each with half of a tile's outputs
constexpr int kConsumers = kConsumerWarps * kWarp;
constexpr int kThreads = kConsumers + kWarp;

enum class Schedule { kSpread, kInTurn };
enum class Epilogue { kStore, kAdd, kGate };

// What is fixed when a kernel is compiled.
template <Precision Format, int Rows>
struct Shape {
  static constexpr Precision kFormat = Format;
  static constexpr int kRows = Rows;
  static constexpr bool kHasScales = keeps_bytes(Format);
  static constexpr int kTileDepth = kLineBytes * 8 / bits_in(Format);
  static constexpr int kTileBytes = tile_bytes_of(Format);
  static constexpr int kInputBytes = Rows * kLineBytes;
  static constexpr int kStageBytes = round_up(kInputBytes + kTileBytes, 1024);
  // Barriers, then the rows' scales.
  static constexpr int kTailBytes = 16 * kMaxStages + 16 + (kHasScales ? Rows * sizeof(float) : 0);

  using Sum = std::conditional_t<Format == Precision::kW8A8, int, float>;
  using Sums = Sum[Rows / 2];
};

struct Args {
  CUtensorMap in;
  TileView weights;
  const float* bias;
  const float* weight_scales;
  const float* row_scales;
  Matrix out;
  Epilogue epilogue;
  int segments;
  int stages;
  int pace;  // cycles between the tiles that are fetched early
  RowTiles tiles;

  __device__ int segment_start(int segment) const { return weights.depth_tiles * segment / segments; }
};

// A ring of stages, each the inputs of a tile of rows and the matching weight tile.
template <class S>
struct Ring {
  std::uint32_t base;
  std::uint32_t barriers;
  int stages;
  int stage = 0;
  int parity = 0;

  __device__ std::uint32_t inputs() const { return base + stage * S::kStageBytes; }
  __device__ std::uint32_t weights() const { return inputs() + S::kInputBytes; }
  __device__ Barrier full() const { return {barriers + 16 * stage}; }
  __device__ Barrier empty() const { return {barriers + 16 * stage + 8}; }
  __device__ void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }

  template <class Of>
  __device__ void multiply(typename S::Sums& sums, bool keep) const {
    const std::uint64_t a = describe_operand(weights() + threadIdx.x / 128 * (kOperandBytes / 2));
    const std::uint64_t b = describe_operand(inputs());
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kLineBytes / 32; ++step)
      wgmma(Of{}, sums, a + 2 * step, b + 2 * step, keep || step > 0);
    wgmma_commit();
  }
};

__device__ inline int strip_of(RowSpan rows) { return static_cast<int>(rows.group * gridDim.z + blockIdx.z); }

// One thread's work. Weights depend on no other kernel, so they are under way before those have ended.
template <class S>
__device__ void produce(const Args& args, RowSpan rows, Ring<S> ring, int begin, int end) {
  const char* strip = args.weights.strip(strip_of(rows));
  const std::uint64_t policy = cache_policy(gridDim.y == 1 || (args.tiles.group_count > 1 && S::kRows < 128));
  const auto load_weights = [&](const Ring<S>& at, int tile) {
    at.full().arrive_expecting(S::kInputBytes + S::kTileBytes);
    copy_flat(at.weights(), strip + tile * S::kTileBytes, S::kTileBytes, at.full(), policy);
  };
  const int early_end = min(begin + ring.stages, end);
  Ring<S> early = ring;
  const std::int64_t start = clock64();
  for (int tile = begin; tile < early_end; ++tile, early.advance()) {
    while (clock64() - start < std::int64_t{tile - begin} * args.pace) continue;
    load_weights(early, tile);
  }
  wait_for_earlier_kernels();
  for (int tile = begin; tile < end; ++tile, ring.advance()) {
    if (tile >= early_end) {
      ring.empty().wait(ring.parity ^ 1);
      load_weights(ring, tile);
    }
    copy_box(ring.inputs(), &args.in, tile * S::kTileDepth, rows.first, ring.full());
  }
}

template <class S>
__device__ void sum_segment(Ring<S>& ring, int tiles, typename S::Sums& sums) {
  // Many rows keep one tile's products in flight while the next are issued. Few would rather free the stage.
  constexpr int kPending = S::kRows > 64 ? 1 : 0;
  const bool signals = threadIdx.x % kWarp == 0;
  Barrier previous{};
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    ring.full().wait(ring.parity);
    ring.template multiply<std::conditional_t<S::kHasScales, OfInt8, OfBf16>>(sums, tile > 0);
    wgmma_wait<kPending>();
    if (signals && tile >= kPending) (kPending == 0 ? ring.empty() : previous).arrive();
    previous = ring.empty();
  }
  wgmma_wait<0>();
  pin(sums);
  if (signals && kPending > 0) previous.arrive();
}

// Each tile is summed from zero and then scaled. That also keeps the tensor cores' FP8 sums short, which have
// fewer bits than fp32.
template <class S>
  requires(S::kFormat == Precision::kFp8)
__device__ void sum_segment(Ring<S>& ring, int tiles, typename S::Sums& sums) {
  typename S::Sums part = {};
#pragma unroll
  for (float& sum : sums) sum = 0;
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    ring.full().wait(ring.parity);
    const float2 scales = load_shared_pair(ring.weights() + kOperandBytes + threadIdx.x / 4 * sizeof(float2));
    ring.template multiply<OfFp8>(part, false);
    wgmma_wait<0>();
    pin(part);
    __syncwarp();
    if (threadIdx.x % kWarp == 0) ring.empty().arrive();
#pragma unroll
    for (int i = 0; i < S::kRows / 2; ++i) sums[i] = fmaf(part[i], i % 4 < 2 ? scales.x : scales.y, sums[i]);
  }
}

// The order of integer sums is no matter.
template <class S>
__device__ void sum_in_turn(const Args& args, Ring<S> ring, typename S::Sums& total) {
  if constexpr (S::kFormat == Precision::kW8A8) return sum_segment(ring, args.weights.depth_tiles, total);
  typename S::Sums sums = {};
  for (int segment = 0; segment < args.segments; ++segment) {
    sum_segment(ring, args.segment_start(segment + 1) - args.segment_start(segment), sums);
#pragma unroll
    for (int i = 0; i < S::kRows / 2; ++i) total[i] += sums[i];
  }
}

// What one consumer thread has of a group of 8 rows: two neighbouring outputs of two neighbouring rows, the
// first output first.
template <class Sum>
struct __align__(16) Quad {
  Sum at[4];

  template <int Size>
  __device__ static Quad of(const Sum (&sums)[Size], int group) {
    return {sums[4 * group], sums[4 * group + 1], sums[4 * group + 2], sums[4 * group + 3]};
  }
};

// Turns the quads of one consumer thread into outputs.
template <class S>
class Writer {
 public:
  __device__ Writer(const Args& args, RowSpan rows, int consumer, const float* row_scales)
      : args_(args), rows_(rows), consumer_(consumer), row_scales_(row_scales) {
    const auto pair_of = [&](const float* values) {
      return __ldg(reinterpret_cast<const float2*>(values) + strip_of(rows) * (kTileCols / 2) + consumer / 4);
    };
    if (args.bias != nullptr) bias_ = pair_of(args.bias);
    if constexpr (S::kFormat == Precision::kW8A8) scales_ = pair_of(args.weight_scales);
  }

  __device__ void write(int group, Quad<typename S::Sum> quad) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = group * 8 + consumer_ % 4 * 2 + i;
      if (rows_.first + row >= rows_.end) return;
      float2 pair{static_cast<float>(quad.at[i]), static_cast<float>(quad.at[2 + i])};
      if constexpr (S::kHasScales)
        pair = {pair.x * row_scales_[row] * scales_.x, pair.y * row_scales_[row] * scales_.y};
      write_pair(rows_.first + row, {pair.x + bias_.x, pair.y + bias_.y});
    }
  }

 private:
  // The padding keeps its zeros, even for a row that is not finite.
  __device__ void write_pair(int row, float2 pair) const {
    const Matrix out = args_.out;
    const int col = static_cast<int>(blockIdx.z) * kTileCols + consumer_ / 4 * 2;
    if (args_.epilogue == Epilogue::kGate) {
      const float value = __fdividef(pair.x, 1 + __expf(-pair.x)) * pair.y;
      if (col / 2 < out.cols) out.row<Bf16>(row)[col / 2] = {static_cast<std::uint16_t>(pack_pair(value, 0))};
    } else if (col < out.cols) {
      if (col + 1 == out.cols) pair.y = 0;
      auto* to = reinterpret_cast<float2*>(out.row<float>(row) + col);
      // An output has this one addend, so there is no order to vary. The atomic only saves a trip to memory.
      if (args_.epilogue == Epilogue::kAdd) {
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(pair.x), "f"(pair.y));
      } else {
        *to = pair;
      }
    }
  }

  const Args& args_;
  RowSpan rows_;
  int consumer_;
  const float* row_scales_;
  float2 bias_{};
  float2 scales_{1, 1};
};

// Each block of a cluster finishes the quads of an equal share of the consumer threads.
__device__ inline int consumer_to_finish(int blocks) {
  const int share = kConsumers / blocks;
  return static_cast<int>(blockIdx.x * share + (threadIdx.x & (share - 1)));
}

// The blocks send it their sums, to where its ring was, as [sender][group][consumer of the share].
template <class S>
__device__ void finish_in_cluster(const Args& args, const Writer<S>& writer, const typename S::Sums& sums,
                                  void* memory, Barrier arrived) {
  using Own = Quad<typename S::Sum>;
  constexpr int kGroups = S::kRows / 8;
  const Own* inbox = static_cast<Own*>(memory);
  const int thread = static_cast<int>(threadIdx.x);
  const int share_bits = __ffs(kConsumers) - __ffs(args.segments);
  const int share = 1 << share_bits;
  const int quads = kGroups * share;
  cluster_sync();
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const Own* to = inbox + blockIdx.x * quads + group * share + (thread & (share - 1));
    send_to_block(thread >> share_bits, shared_address(to), __builtin_bit_cast(float4, Own::of(sums, group)),
                  arrived);
  }
  arrived.wait(0);
  for (int quad = thread; quad < quads; quad += kConsumers) {
    Own total{};
#pragma unroll
    for (int sender = 0; sender < kMaxSegments; ++sender) {
      if (sender >= args.segments) break;
      const Own part = inbox[sender * quads + quad];
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
    }
    writer.write(quad >> share_bits, total);
  }
}

// The grid is (segment if spread, row tile, strip).
template <class S, Schedule Order>
__global__ void __launch_bounds__(kThreads, Order == Schedule::kInTurn ? 1 : 2)
    matmul_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const std::uint32_t base = shared_address(memory);
  Ring<S> ring{base, base + args.stages * S::kStageBytes, args.stages};
  const Barrier sums_arrived{ring.barriers + 16 * kMaxStages};
  auto* row_scales = reinterpret_cast<float*>(memory + (sums_arrived.address - base) + 16);
  const bool in_cluster = Order == Schedule::kSpread && args.segments > 1;
  if (!args.tiles.groups.are_fresh) let_next_kernel_start();
  if (threadIdx.x == 0) {
    for (Ring<S> each = ring; each.parity == 0; each.advance()) {
      each.full().init(1);
      each.empty().init(kConsumerWarps);
    }
    sums_arrived.init(1);
    if (in_cluster) sums_arrived.arrive_expecting(S::kRows * kTileCols * sizeof(float));
    publish_barriers();
    prefetch_map(&args.in);
  }
  __syncthreads();
  if (args.tiles.groups.are_fresh) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
  }
  const RowSpan rows = args.tiles.find<S::kRows>(static_cast<int>(blockIdx.y));
  if (rows.first == rows.end) return wait_for_earlier_kernels();

  const int begin = args.segment_start(static_cast<int>(blockIdx.x));
  const int end =
      args.segment_start(Order == Schedule::kSpread ? static_cast<int>(blockIdx.x) + 1 : args.segments);
  // The shuffle tells the compiler that a warp takes one branch, which wgmma needs to stay asynchronous.
  if (__shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0) == kConsumerWarps) {
    if (threadIdx.x == kConsumers) produce(args, rows, ring, begin, end);
    __syncwarp();
    if (in_cluster) cluster_sync();
    return;
  }

  const Writer<S> writer(args, rows, consumer_to_finish(static_cast<int>(gridDim.x)), row_scales);
  wait_for_earlier_kernels();
  if constexpr (S::kHasScales) {
    if (threadIdx.x < min(S::kRows, rows.end - rows.first))
      row_scales[threadIdx.x] = args.row_scales[rows.first + threadIdx.x];
    asm volatile("bar.sync 1, %0;" ::"n"(kConsumers) : "memory");
  }
  typename S::Sums sums = {};
  if constexpr (Order == Schedule::kSpread) {
    sum_segment(ring, end - begin, sums);
    if (in_cluster) return finish_in_cluster(args, writer, sums, memory, sums_arrived);
  } else {
    sum_in_turn(args, ring, sums);
  }
#pragma unroll
  for (int group = 0; group < S::kRows / 8; ++group)
    writer.write(group, Quad<typename S::Sum>::of(sums, group));
}

}  // namespace forerun::cuda::tiled
