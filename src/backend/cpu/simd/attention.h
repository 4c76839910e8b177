#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// A score is computed in one lane, alike in every lane, and then put at its key's position. All that follows
// goes by position, so the cells in which a tree's keys lie change no bit.
template <class Isa, int Heads = Isa::kTileHeads>
class Attention : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kVectors = kLinePairs / S::kLanes;
  static constexpr int kBlockKeys = kLinePairs;

 public:
  static void run(const AttentionTask& task) {
    if constexpr (Heads > 1) {
      if (task.heads < Heads) return Attention<Isa, Heads - 1>::run(task);
    }
    const int far_end = task.position + 1 > kNearCells ? task.position + 1 - kNearCells : 0;
    const int begin = S::min(task.first_key, far_end) / kBlockKeys * kBlockKeys;
    score_keys(task, begin, far_end);
    float totals[Heads];
    for (int head = 0; head < Heads; ++head)
      totals[head] = weigh(task, task.scores + head * task.score_stride, begin);
    for (int span = 0; span * kSpan < task.width; ++span) mix_values(task, span, far_end, totals);
  }

 private:
  // For each head, a sum for the lower and one for the upper halves of a line.
  struct Sums {
    Floats lower[Heads][kVectors] = {};
    Floats upper[Heads][kVectors] = {};

    // Head h takes the halves times factors[h * stride] and factors[h * stride + Offset].
    template <int Offset>
    [[gnu::always_inline]] void add(const Pair* line, const float* factors, int stride) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Words pairs = S::words(line + v * S::kLanes);
#pragma GCC unroll 8
        for (int h = 0; h < Heads; ++h)
          lower[h][v] = Isa::fma(S::lower(pairs), S::all(factors[h * stride]), lower[h][v]);
        const Floats high = S::upper(pairs);
#pragma GCC unroll 8
        for (int h = 0; h < Heads; ++h)
          upper[h][v] = Isa::fma(high, S::all(factors[h * stride + Offset]), upper[h][v]);
      }
    }
  };

  static const Pair* keys_of(const AttentionTask& task, int block) {
    return task.keys + block * task.block_pairs;
  }
  static int tile_pairs(const AttentionTask& task) { return task.stride / 2 * kBlockKeys; }

  // Blocks lie apart, where no hardware prefetcher follows: meanwhile this fetches the block's values and
  // `next`.
  static void score_block(const AttentionTask& task, const Pair* keys, const Pair* next, float* out,
                          int out_stride) {
    Sums sums;
    const Pair* values = keys + tile_pairs(task);
    for (int pair = 0; pair < task.stride / 2; ++pair) {
      __builtin_prefetch(next + pair * kLinePairs, 0, 3);
      __builtin_prefetch(values + pair * kLinePairs, 0, 2);
      sums.template add<1>(keys + pair * kLinePairs, task.queries + 2 * pair, task.stride);
    }
#pragma GCC unroll 8
    for (int h = 0; h < Heads; ++h) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        S::store(out + h * out_stride + v * S::kLanes, sums.lower[h][v] + sums.upper[h][v]);
    }
  }

  static void score_keys(const AttentionTask& task, int begin, int far_end) {
    for (int key = begin; key < far_end; key += kBlockKeys) {
      const int* block = task.blocks + key / kBlockKeys;  // the near keys follow, so there is a next block
      score_block(task, keys_of(task, block[0]), keys_of(task, block[1]), task.scores + key,
                  task.score_stride);
    }
    float block_scores[Heads][kBlockKeys];
    int scored = -1;
    for (int key = far_end; key <= task.position; ++key) {
      const int cell = task.near_cells[key - task.position + kNearCells - 1];
      if (cell / kBlockKeys != scored) {
        scored = cell / kBlockKeys;
        score_block(task, keys_of(task, scored), keys_of(task, scored), block_scores[0], kBlockKeys);
      }
      for (int h = 0; h < Heads; ++h)
        task.scores[h * task.score_stride + key] = block_scores[h][cell % kBlockKeys];
    }
  }

  // Turns scores into weights, and returns their sum.
  static float weigh(const AttentionTask& task, float* scores, int begin) {
    for (int key = begin; key < task.first_key; ++key) scores[key] = -S::kInfinity;
    S::store(scores + task.position + 1, S::all(-S::kInfinity));
    Floats tops = S::all(-S::kInfinity);
    for (int key = begin; key <= task.position; key += S::kLanes)
      tops = S::max(tops, S::floats(scores + key));
    const float top = S::max_of(tops);
    const float scale = 1 / __builtin_sqrtf(static_cast<float>(task.width));
    Floats totals{};
    for (int key = begin; key <= task.position; key += S::kLanes) {
      const Floats weights = S::exp((S::floats(scores + key) - top) * scale);
      S::store(scores + key, weights);
      totals += weights;
    }
    return S::sum_of(totals);
  }

  static void mix_values(const AttentionTask& task, int span, int far_end, const float* totals) {
    Sums sums;
    const int offset = tile_pairs(task) + span * kBlockKeys * kLinePairs;
    for (int key = task.first_key; key <= task.position;) {
      // A run of keys in consecutive cells: the rest of a far block, or one near key.
      const bool far = key < far_end;
      const int cell = far ? task.blocks[key / kBlockKeys] * kBlockKeys + key % kBlockKeys
                           : task.near_cells[key - task.position + kNearCells - 1];
      const int end = far ? S::min(far_end, (key / kBlockKeys + 1) * kBlockKeys) : key + 1;
      const Pair* line = keys_of(task, cell / kBlockKeys) + offset + cell % kBlockKeys * kLinePairs;
      for (; key < end; ++key, line += kLinePairs)
        sums.template add<0>(line, task.scores + key, task.score_stride);
    }
    float result[Heads][kSpan];  // room for activations of either type
#pragma GCC unroll 8
    for (int h = 0; h < Heads; ++h) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        S::store_activations(result[h], v * S::kLanes, sums.lower[h][v] / totals[h]);
        S::store_activations(result[h], kLinePairs + v * S::kLanes, sums.upper[h][v] / totals[h]);
      }
    }
    for (int h = 0; h < Heads; ++h) {
      __builtin_memcpy(static_cast<char*>(task.out) + (h * task.width + span * kSpan) * S::kActivationBytes,
                       result[h], S::min(kSpan, task.width - span * kSpan) * S::kActivationBytes);
    }
  }
};

}  // namespace forerun::cpu
