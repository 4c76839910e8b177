#include "backend/cuda/host/coded_matmul.cuh"

#include "backend/cpu/coded_arithmetic.h"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {
namespace coded {

using cpu::kHalfInputs;
using cpu::Pair;

// A block computes a tile of rows for two *sides* of 32 columns: gates and the values that they gate, or
// neighbours. In each step it unpacks 256 inputs of both operands to bytes in shared memory. A warp
// multiplies 16 columns with up to four fragments of 8 rows.
constexpr int kThreads = 256;
constexpr int kRows = 64;
constexpr int kSideCols = 32;
constexpr int kCols = 2 * kSideCols;
constexpr int kStepInputs = 256;
constexpr int kHalves = kStepInputs / kHalfInputs;
constexpr int kLineWords = kStepInputs / 4 + 4;  // the padding spreads a fragment over all banks
constexpr int kFragments = 4;

struct alignas(16) InputScale {
  float scale;
  float sums[3];  // of the first 16 bytes, the others and all 32
};

struct Shared {
  alignas(16) Pair codes[kCols][kLineWords];
  alignas(16) Pair bytes[kRows][kLineWords];
  alignas(8) cpu::SpanScale steps[2 * kHalves][kCols];
  InputScale inputs[kHalves][kRows + 1];
};

struct Tile {
  int group;
  int first_row;
  int rows;  // 0 if the block has no tile
};

// Finds tile `index` among those of the groups that the GPU holds. Every warp does so by itself.
__device__ Tile find_tile(const CodedProduct& p, int index) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
  for (int group = p.first_group + lane; group - lane < p.end_group; group += 32) {
    int start = 0;
    int end = 0;
    if (group < p.end_group) {
      const bool is_held = p.staged.words != nullptr || p.weights.table[group].words != nullptr;
      start = p.slab.start(group);
      end = is_held ? p.slab.start(group + 1) : start;
    }
    const int own = ceil_div(end - start, kRows);
    int through = own;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0U, through, distance);
      if (lane >= distance) through += before;
    }
    if (const unsigned found = __ballot_sync(~0U, through > index)) {
      const int owner = __ffs(static_cast<int>(found)) - 1;
      const int first = __shfl_sync(~0U, start + (index - through + own) * kRows, owner);
      return {group - lane + owner, first, lesser(__shfl_sync(~0U, end, owner) - first, kRows)};
    }
    index -= __shfl_sync(~0U, through, 31);
  }
  return {};
}

// The output column and the part of the tile's column `own`.
__device__ int col_of(const CodedProduct& p, int own) {
  const auto block = static_cast<int>(blockIdx.y);
  return p.weights.is_gated ? block * kSideCols + own % kSideCols : block * kCols + own;
}
__device__ int part_of(const CodedProduct& p, int own) { return p.weights.is_gated ? own / kSideCols : 0; }

// The first word of the tile's column `own`. Columns beyond the last repeat it.
__device__ const Pair* words_of(const CodedProduct& p, int group, int own) {
  const DevicePanels& w = p.weights;
  GroupWords held = w.table[group];
  if (held.words == nullptr)
    held = {p.staged.words + (group - p.first_group) * w.group_pairs, p.staged.plane_pairs};
  const int col = lesser(col_of(p, own), p.out.cols - 1);
  const std::int64_t first =
      std::int64_t{col / w.panel_cols} * (w.pairs[0] + w.pairs[1]) + part_of(p, own) * w.pairs[0];
  return held.words + col % w.panel_cols / w.lanes * held.plane_pairs + first * w.lanes + col % w.lanes;
}

// A thread unpacks one group of one column.
__device__ void unpack_weights(const CodedProduct& p, const Pair* column, int first_input, Shared& shared) {
  const int own = static_cast<int>(threadIdx.x) % kCols;
  const int in_step = static_cast<int>(threadIdx.x) / kCols;
  const int group = first_input / cpu::kGroupSize + in_step;
  if (group * cpu::kGroupSize >= p.in.cols) return;
  const cpu::CodeWords& layout = p.weights.codes[part_of(p, own)];
  const int in_block = layout.block_groups == 1 ? 0 : in_step;
  const int block = layout.block_groups == 1 ? group : group / cpu::kMaxBlockGroups;
  const cpu::CodeBlock stored{layout, column + block * layout.block_words * p.weights.lanes, p.weights.lanes};
  Pair fours[cpu::kFours];
  stored.read_codes(in_block, fours);
  const int spans = layout.span == 16 ? 4 : 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < spans) shared.steps[in_step * spans + i][own] = stored.scale(in_block * spans + i);
  }
#pragma unroll
  for (int i = 0; i < cpu::kFours; i += 4)
    *reinterpret_cast<uint4*>(&shared.codes[own][in_step * cpu::kFours + i]) = {fours[i], fours[i + 1],
                                                                                fours[i + 2], fours[i + 3]};
}

// A thread quantises half a group of one row at a time.
__device__ void round_inputs(const CodedProduct& p, Tile tile, int first_input, Shared& shared) {
  const int half = static_cast<int>(threadIdx.x) % kHalves;
  const int first = first_input + half * kHalfInputs;
  if (first >= round_up(p.in.cols, cpu::kGroupSize)) return;
  for (int row = static_cast<int>(threadIdx.x) / kHalves; row < tile.rows; row += kThreads / kHalves) {
    const auto* from = reinterpret_cast<const uint4*>(p.in.row<Bf16>(tile.first_row + row) + first);
    float values[kHalfInputs];
#pragma unroll
    for (int i = 0; i < kHalfInputs / 8; ++i) {
      const uint4 eight = first + 8 * i < p.in.cols ? from[i] : uint4{};
      const Pair pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (int j = 0; j < 8; ++j)
        values[8 * i + j] = j % 2 == 0 ? first_of(pairs[j / 2]) : second_of(pairs[j / 2]);
    }
    const cpu::RoundedHalf rounded(values, p.weights.bounds_pairs);
    const auto& [fours, scale, sums] = rounded;
    auto* to = reinterpret_cast<uint4*>(&shared.bytes[row][half * kHalfInputs / 4]);
    to[0] = {fours[0], fours[1], fours[2], fours[3]};
    to[1] = {fours[4], fours[5], fours[6], fours[7]};
    shared.inputs[half][row] = {
        scale,
        {static_cast<float>(sums[0]), static_cast<float>(sums[1]), static_cast<float>(sums[0] + sums[1])}};
  }
}

// The sums of a span's products, as floats plus kIntegerRounder, which saves the conversions. Element i is of
// column lane / 4 + 8 * (i / 2) and of row 2 * (lane % 4) + i % 2.
template <int Spans>
__device__ void multiply_span(const Pair (&codes)[4], const Pair (&bytes)[2], int span, Pair (&sums)[4]) {
  constexpr Pair kStart = 0x4b400000;
  if constexpr (Spans == 1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%10,%10,%10,%10};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(codes[0]), "r"(codes[1]), "r"(codes[2]), "r"(codes[3]), "r"(bytes[0]), "r"(bytes[1]),
          "r"(kStart));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(codes[2 * span]), "r"(codes[2 * span + 1]), "r"(bytes[span]), "r"(kStart));
  }
}

// The first column and row of a thread's elements, within the tile.
__device__ int own_col() { return static_cast<int>(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4); }
__device__ int warp_row() { return static_cast<int>(threadIdx.x / 128 * 8); }
__device__ int own_row(int fragment) {
  return warp_row() + 16 * fragment + static_cast<int>(threadIdx.x % 4 * 2);
}

template <int Spans, bool HasLows>
__device__ void multiply_step(const Shared& shared, int halves, int rows, float zero,
                              float (&sums)[kFragments][4]) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
  const int col = own_col();
  for (int half = 0; half < halves; ++half) {
    const int word = half * kHalfInputs / 4 + lane % 4;
    const Pair codes[] = {shared.codes[col][word], shared.codes[col + 8][word], shared.codes[col][word + 4],
                          shared.codes[col + 8][word + 4]};
    cpu::SpanScale steps[Spans][2];
#pragma unroll
    for (int i = 0; i < 2 * Spans; ++i)
      steps[i / 2][i % 2] = shared.steps[half * Spans + i / 2][col + i % 2 * 8];
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const int first_row = warp_row() + 16 * fragment;
      if (first_row >= rows) break;
      const Pair* line = shared.bytes[first_row + lane / 4];
      const Pair bytes[] = {line[word], line[word + 4]};
      const InputScale inputs[] = {shared.inputs[half][own_row(fragment)],
                                   shared.inputs[half][own_row(fragment) + 1]};
      Pair products[Spans][4];
#pragma unroll
      for (int span = 0; span < Spans; ++span) multiply_span<Spans>(codes, bytes, span, products[span]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const InputScale& input = inputs[i % 2];
        cpu::SpanProduct spans[Spans];
#pragma unroll
        for (int span = 0; span < Spans; ++span) {
          // These are integers below 2^24, so nothing is rounded.
          const float total = input.sums[Spans == 1 ? 2 : span];
          const float excess = HasLows ? cpu::kIntegerRounder : fmaf(zero, total, cpu::kIntegerRounder);
          spans[span] = {float_from_bits(products[span][i]) - excess, steps[span][i / 2],
                         total * input.scale};
        }
        sums[fragment][i] = cpu::add_half(sums[fragment][i], spans, input.scale, HasLows);
      }
    }
  }
}

// The sums pass through shared memory, where a gate meets its value and a row's columns become neighbours.
__device__ void finish(const CodedProduct& p, Tile tile, const float (&sums)[kFragments][4], Shared& shared) {
  auto* results = reinterpret_cast<float (*)[kLineWords]>(shared.bytes);
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i)
    results[own_row(i / 4) + i % 2][own_col() + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  __syncthreads();
  const DevicePanels& w = p.weights;
  const int width = w.is_gated ? kSideCols : kCols;
  const int own = static_cast<int>(threadIdx.x) % width;
  const int col = col_of(p, own);
  if (col >= p.out.cols) return;
  for (int row = static_cast<int>(threadIdx.x) / width; row < tile.rows; row += kThreads / width) {
    const auto biased = [&](int part) {
      const float sum = results[row][own + part * kSideCols];
      return w.bias == nullptr ? sum
                               : sum + w.bias[(tile.group * (w.is_gated ? 2 : 1) + part) * p.out.cols + col];
    };
    if (w.is_gated) {
      p.out.row<Bf16>(tile.first_row + row)[col] =
          cpu::to_normal_bf16(cpu::gated_as_cpu(w.gate, biased(0), biased(1)));
    } else {
      float& out = p.out.row<float>(tile.first_row + row)[col];
      out = p.adds ? out + biased(0) : biased(0);
    }
  }
}

// The grid is (tiles of rows, tile of columns).
__global__ void __launch_bounds__(kThreads, 3) matmul_kernel(const __grid_constant__ CodedProduct p) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  wait_for_earlier_kernels();
  const cpu::CodeWords& layout = p.weights.codes[part_of(p, own_col())];
  const int inputs = round_up(p.in.cols, cpu::kGroupSize);
  for (auto index = static_cast<int>(blockIdx.x);; index += static_cast<int>(gridDim.x)) {
    const Tile tile = find_tile(p, index);
    if (tile.rows == 0) return;
    const Pair* column = words_of(p, tile.group, static_cast<int>(threadIdx.x) % kCols);
    float sums[kFragments][4] = {};
    for (int first = 0; first < inputs; first += kStepInputs) {
      unpack_weights(p, column, first, shared);
      round_inputs(p, tile, first, shared);
      __syncthreads();
      const int halves = lesser(inputs - first, kStepInputs) / kHalfInputs;
      const auto zero = static_cast<float>(layout.zero);
      if (layout.span == 16) {
        zero < 0 ? multiply_step<2, true>(shared, halves, tile.rows, zero, sums)
                 : multiply_step<2, false>(shared, halves, tile.rows, zero, sums);
      } else {
        zero < 0 ? multiply_step<1, true>(shared, halves, tile.rows, zero, sums)
                 : multiply_step<1, false>(shared, halves, tile.rows, zero, sums);
      }
      __syncthreads();
    }
    finish(p, tile, sums, shared);
    __syncthreads();
  }
}

}  // namespace coded

void multiply_coded(Stream& stream, const CodedProduct& product) {
  const int groups = product.end_group - product.first_group;
  const int rows = product.slab.rows;
  // Enough blocks for evenly used groups. Blocks take further tiles if these groups have more than their
  // share.
  const int tiles = lesser(rows, groups * (1 + rows / product.weights.groups / coded::kRows));
  const int cols = product.weights.is_gated ? coded::kSideCols : coded::kCols;
  stream.launch<coded::matmul_kernel>(
      {dim3(tiles, ceil_div(product.out.cols, cols)), coded::kThreads, Part::kLayers, sizeof(coded::Shared)},
      product);
}

}  // namespace forerun::cuda
