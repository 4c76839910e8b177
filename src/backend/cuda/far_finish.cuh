// The near keys in the far kernel, as further tiles in which each warp fetches one row's. The arithmetic is
// that of the merge kernel. A block that has all far keys of its rows then writes their results itself.
#pragma once

#include "backend/cuda/far_lines.cuh"

namespace forerun::cuda::far {

class NearFeed {
 public:
  // It takes every `step`-th of the rows.
  __device__ NearFeed(const AttentionArgs& args, int kv_head, int first_row, int rows, int step = 1)
      : args_(args),
        kv_head_(kv_head),
        row_(first_row + static_cast<int>(threadIdx.x / kWarp) * step),
        end_(first_row + rows),
        step_(step) {
    look_up();
  }

  template <int Width>
  __device__ void fetch(KvTile<Width> tile) {
    if (row_ >= end_) return;
    constexpr int kPieces = Width / 8;
    wait_for_earlier_kernels();
#pragma unroll
    for (int first = 0; first < kNearKeys; first += kWarp / kPieces) {
      const int key = first + lane() / kPieces;
      const int cell = __shfl_sync(kWholeWarp, cell_, key);
      const Bf16* from = args_.cache.keys(cell / kBlockTokens, kv_head_) + cell % kBlockTokens * Width +
                         lane() % kPieces * 8;
      const int line = static_cast<int>(threadIdx.x / kWarp) * kNearKeys + key;
      copy_async(tile.keys().at(line, lane() % kPieces), from, true);
      copy_async(tile.values().at(line, lane() % kPieces), from + kBlockTokens * Width, true);
    }
    row_ += kNearRows * step_;
    look_up();
  }

 private:
  __device__ void look_up() {
    if (row_ < end_) cell_ = NearKeys(args_, row_).cell;
  }

  const AttentionArgs& args_;
  int kv_head_;
  int row_;
  int end_;
  int step_;
  int cell_ = 0;
};

// Attends the lines of `row` to its near keys, which start at `first_key` of the tile.
template <int Width, int Own>
__device__ void add_near(WarpLines<Width, Own>& lines, int row, KvTile<Width> tile, int first_key) {
  if (!__any_sync(kWholeWarp, lines.own[0].row == row || lines.own[1].row == row)) return;
  float scores[2][4] = {};
  Partial<Width, Own> near;
  near.score_some(lines.queries, tile, first_key, scores);
  weigh_line<0>(near.softmax[0], scores, lines.args.scale,
                [&](int key) { return key >= lines.own[0].first_near; });
  weigh_line<1>(near.softmax[1], scores, lines.args.scale,
                [&](int key) { return key >= lines.own[1].first_near; });
  near.mix(scores, [&](int, int element) {
    return tile.values().as_values(first_key, near.first_element() + element);
  });
  near.end_segment();
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    if (lines.own[which].row == row) lines.folded.fold_line(which, near.softmax[which], near.values);
  }
}

template <int Width, int Own>
__device__ void write_results(const AttentionArgs& args, const Line (&lines)[2],
                              Partial<Width, Own>& folded) {
  const KvLayer& cache = args.cache;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const Line& line = lines[which];
    if (line.row < 0) continue;
    if (cache.sinks != nullptr) folded.fold_line(which, sink_of(cache, line.head), {});
    if (threadIdx.x % 4 == 0) args.write_log_sum(line.row, line.head, folded.softmax[which]);
    Bf16* out = args.out.row<Bf16>(line.row) + line.head * cache.heads.head_dim;
#pragma unroll
    for (int i = 0; i < Own / 8; ++i) {
      const int element = folded.first_element() + i * 8 + static_cast<int>(threadIdx.x % 4) * 2;
      const auto result = [&](int e) {
        return __fdividef(folded.values[i][2 * which + e], folded.softmax[which].total);
      };
      std::uint32_t pair = pack_pair(result(0), result(1));
      asm volatile("" : "+r"(pair));  // keeps the divisions out of a branch
      if (element < cache.heads.head_dim) *reinterpret_cast<std::uint32_t*>(out + element) = pair;
    }
  }
}

}  // namespace forerun::cuda::far
