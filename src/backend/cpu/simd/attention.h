#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// The GQA kernel. Each score is computed within one SIMD lane, alike in every lane, and stored at its key's
// position. Everything after that goes by position, so the cells in which a tree's keys lie change no bit.
template <class Isa, bool InBytes, int Heads = Isa::kTileHeads>
class Attention : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kVectors = kLinePairs / S::kLanes;
  static constexpr int kBlockKeys = kLinePairs;
  static constexpr int kLineBytes = kLinePairs * (InBytes ? 2 : 4);

 public:
  static void run(const AttentionTask& task) {
    if constexpr (Heads > 1) {
      if (task.heads < Heads) return Attention<Isa, InBytes, Heads - 1>::run(task);
    }
    const int far_end = task.position + 1 > kNearCells ? task.position + 1 - kNearCells : 0;
    const int begin = S::min(task.first_key, far_end) / kBlockKeys * kBlockKeys;
    score_keys(task, begin, far_end);
    float totals[Heads];
    for (int head = 0; head < Heads; ++head)
      totals[head] = weigh(task, task.scores + head * task.score_stride, begin,
                           task.sinks != nullptr ? task.sinks[head] : -S::kInfinity);
    if constexpr (InBytes) scale_weights(task, far_end);
    for (int span = 0; span * kSpan < task.width; ++span) mix_values(task, span, far_end, totals);
  }

 private:
  // For each head, a sum for the lower and one for the upper halves of a line.
  struct Sums {
    Floats lower[Heads][kVectors] = {};
    Floats upper[Heads][kVectors] = {};

    // Adds the line's lower halves times factors[h * stride], and its upper halves times factors[h * stride +
    // Offset], for each head h.
    template <int Offset>
    [[gnu::always_inline]] void add(const char* line, const float* factors, int stride) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const char* pairs = line + v * (kLineBytes / kVectors);
        const Floats low =
            InBytes ? S::template byte_of_pairs<0>(pairs) : S::lower(S::template load<Words>(pairs));
#pragma GCC unroll 8
        for (int h = 0; h < Heads; ++h) lower[h][v] = Isa::fma(low, S::all(factors[h * stride]), lower[h][v]);
        const Floats high =
            InBytes ? S::template byte_of_pairs<1>(pairs) : S::upper(S::template load<Words>(pairs));
#pragma GCC unroll 8
        for (int h = 0; h < Heads; ++h)
          upper[h][v] = Isa::fma(high, S::all(factors[h * stride + Offset]), upper[h][v]);
      }
    }
  };

  static const char* keys_of(const AttentionTask& task, int block) {
    return task.keys + block * task.block_bytes;
  }
  static const float* scales_of(const AttentionTask& task, const char* tile) {
    return reinterpret_cast<const float*>(tile + task.tile_bytes) - kBlockKeys;
  }

  // Calls visit(first key, end, value tile, offset in the tile) for each stretch of keys in consecutive
  // cells: the rest of a far block, or one near key.
  [[gnu::always_inline]] static void for_each_run(const AttentionTask& task, int far_end, auto visit) {
    for (int key = task.first_key; key <= task.position;) {
      const bool far = key < far_end;
      const int cell = far ? task.blocks[key / kBlockKeys] * kBlockKeys + key % kBlockKeys
                           : task.near_cells[key - task.position + kNearCells - 1];
      const int end = far ? S::min(far_end, (key / kBlockKeys + 1) * kBlockKeys) : key + 1;
      visit(key, end, keys_of(task, cell / kBlockKeys) + task.tile_bytes, cell % kBlockKeys);
      key = end;
    }
  }

  // Scores one KV block. The hardware prefetcher cannot follow a block table, so this also prefetches the
  // block's values and the keys at `next`.
  static void score_block(const AttentionTask& task, const char* keys, const char* next, float* out,
                          int out_stride) {
    Sums sums;
    const char* values = keys + task.tile_bytes;
    for (int pair = 0; pair < task.stride / 2; ++pair) {
      __builtin_prefetch(next + pair * kLineBytes, 0, 3);
      __builtin_prefetch(values + pair * kLineBytes, 0, 2);
      sums.template add<1>(keys + pair * kLineBytes, task.queries + 2 * pair, task.stride);
    }
#pragma GCC unroll 8
    for (int h = 0; h < Heads; ++h) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Floats scores = sums.lower[h][v] + sums.upper[h][v];
        if constexpr (InBytes) scores *= S::floats(scales_of(task, keys) + v * S::kLanes);
        S::store(out + h * out_stride + v * S::kLanes, scores);
      }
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

  // Turns scores into unnormalised softmax weights, and returns their sum, with the sink's.
  static float weigh(const AttentionTask& task, float* scores, int begin, float sink) {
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
    return S::sum_of(totals) + S::exp(S::all(sink - top * scale))[0];
  }

  static void scale_weights(const AttentionTask& task, int far_end) {
    for_each_run(task, far_end, [&](int first, int end, const char* tile, int place) {
      const float* scales = scales_of(task, tile) + place;
      for (int h = 0; h < Heads; ++h) {
        for (int key = first; key < end; ++key)
          task.scores[h * task.score_stride + key] *= scales[key - first];
      }
    });
  }

  static void mix_values(const AttentionTask& task, int span, int far_end, const float* totals) {
    Sums sums;
    for_each_run(task, far_end,
                 [&](int key, int end, const char* tile, int place) __attribute__((always_inline)) {
                   for (const char* line = tile + (span * kBlockKeys + place) * kLineBytes; key < end;
                        ++key, line += kLineBytes)
                     sums.template add<0>(line, task.scores + key, task.score_stride);
                 });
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
