#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// The MLA kernel. Keys are taken in the order of the list, so the cells in which they lie change no bit.
template <class Isa>
class MlaKernel : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kHeads = Isa::kTileHeads;
  static constexpr int kVectors = 2;

 public:
  static void run(const MlaTask& task) {
    const float* queries[kHeads];
    for (int h = 0; h < kHeads; ++h)
      queries[h] = task.queries + S::min(h, task.heads - 1) * task.query_stride;
    for (int key = 0; key < task.keys; ++key) score(task, queries, key);
    float totals[kHeads];
    for (int h = 0; h < kHeads; ++h) totals[h] = weigh(task, h);
    for (int col = 0; col < task.value_width; col += kVectors * S::kLanes) mix(task, col, totals);
  }

 private:
  static Floats widen(const MlaTask& task, int key, int col) {
    const std::uint16_t* cell = task.cache + std::int64_t{task.cells[key]} * task.cell_width;
    return S::lower(__builtin_convertvector(S::template load<typename Isa::Halves>(cell + col), Words));
  }

  static void score(const MlaTask& task, const float* const* queries, int key) {
    Floats sums[kHeads] = {};
    for (int col = 0; col < task.key_width; col += S::kLanes) {
      const Floats elements = widen(task, key, col);
#pragma GCC unroll 8
      for (int h = 0; h < kHeads; ++h) sums[h] = Isa::fma(S::floats(queries[h] + col), elements, sums[h]);
    }
    for (int h = 0; h < kHeads; ++h)
      task.scores[h * task.score_stride + key] = S::sum_of(sums[h]) * task.scale;
  }

  // Turns scores into weights, and returns their sum. The sink counts as one more key.
  static float weigh(const MlaTask& task, int head) {
    float* scores = task.scores + head * task.score_stride;
    S::store(scores + task.keys + 1, S::all(-S::kInfinity));
    scores[task.keys] = task.sinks != nullptr && head < task.heads ? task.sinks[head] : -S::kInfinity;
    Floats tops = S::all(-S::kInfinity);
    for (int key = 0; key <= task.keys; key += S::kLanes) tops = S::max(tops, S::floats(scores + key));
    const float top = S::max_of(tops);
    Floats totals{};
    for (int key = 0; key <= task.keys; key += S::kLanes) {
      const Floats weights = S::exp(S::floats(scores + key) - top);
      S::store(scores + key, weights);
      totals += weights;
    }
    const float total = S::sum_of(totals);
    if (task.log_sums != nullptr && head < task.heads)
      task.log_sums[head * task.log_sum_stride] = top + __builtin_logf(total);
    return total;
  }

  static void mix(const MlaTask& task, int col, const float* totals) {
    Floats sums[kHeads][kVectors] = {};
    for (int key = 0; key < task.keys; ++key) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        const Floats values = widen(task, key, col + v * S::kLanes);
#pragma GCC unroll 8
        for (int h = 0; h < kHeads; ++h)
          sums[h][v] = Isa::fma(values, S::all(task.scores[h * task.score_stride + key]), sums[h][v]);
      }
    }
    for (int h = 0; h < task.heads; ++h) {
      for (int v = 0, at = col; v < kVectors; ++v, at += S::kLanes)
        S::store_activations(task.out, h * task.out_stride + at,
                             S::first_lanes(sums[h][v] / totals[h], task.value_width - at));
    }
  }
};

}  // namespace forerun::cpu
