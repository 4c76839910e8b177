#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Attention's two matmuls, Q K^T and P V, for a tile of queries and kProductLines lines of KV at each step.
// Every output is one running sum over its steps, whatever the tile's size.
template <class Isa, bool InBytes>
class KvProduct : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kLineVectors = kLinePairs / S::kLanes;
  static constexpr int kSums = Isa::kTileRows * Isa::kPanelVectors;  // as many as fit in the registers

 public:
  static constexpr int kQueries = kSums / kLineVectors < 6 ? kSums / kLineVectors : 6;
  static constexpr int kLineBytes = kLinePairs * (InBytes ? 2 : 4);
  static constexpr int kFactorBytes = S::kAttendsInBf16 ? 2 : 4;

  // The steps go through KV tiles, `tile_steps` in each. Step i of a tile reads the lines at
  // tiles[t] + i * step_bytes + offsets[l], and multiplies them by a pair of each query's factors.
  struct Operands {
    int queries;
    const void* factors;  // queries or softmax weights
    int factor_stride;
    const char* const* tiles;
    const char* const* ahead;  // for each tile, another one to prefetch; or null
    std::int64_t offsets[kProductLines];
    int steps;
    int tile_steps;
    int step_bytes;
    float* sums;
    int sum_stride;
    bool adds;  // false to overwrite the sums
    int lines;  // the results of later lines are not needed
  };

  template <int Queries = kQueries>
  [[gnu::noinline]] static void multiply(const Operands& op) {
    if constexpr (Queries > 1) {
      if (op.queries < Queries) return multiply<Queries - 1>(op);
    }
    constexpr int kFitting = kSums / (Queries * kLineVectors);
    constexpr int kLines = kFitting >= kProductLines ? kProductLines : kFitting >= 2 ? 2 : 1;
#pragma GCC unroll 1
    for (int line = 0; line < op.lines; line += kLines) multiply_lines<Queries, kLines>(op, line);
  }

 private:
  template <int Half>
  [[gnu::always_inline]] static Floats half_of(const char* pairs) {
    if constexpr (InBytes) return S::template byte_of_pairs<Half>(pairs);
    return Half == 0 ? S::lower(S::template load<Words>(pairs)) : S::upper(S::template load<Words>(pairs));
  }

  [[gnu::always_inline]] static Words bf16_pairs(const char* pairs) {
    if constexpr (!InBytes) return S::template load<Words>(pairs);
    // bf16 holds every int8 exactly.
    return __builtin_bit_cast(Words, half_of<0>(pairs)) >> 16 | __builtin_bit_cast(Words, half_of<1>(pairs));
  }

  // sums[q][v] = add(element(v), factor(q), sums[q][v]). Registers hold the operands of the shorter side.
  template <int Queries, int Vectors>
  [[gnu::always_inline]] static void add_outer(Floats (&sums)[Queries][Vectors], auto element, auto factor,
                                               auto add) {
#pragma GCC unroll 32
    for (int i = 0; i < Queries * Vectors; ++i) {
      const int q = Queries < Vectors ? i % Queries : i / Vectors;
      const int v = Queries < Vectors ? i / Queries : i % Vectors;
      sums[q][v] = add(element(v), factor(q), sums[q][v]);
    }
  }

  template <int Queries, int Lines>
  [[gnu::always_inline]] static void multiply_lines(const Operands& op, int first_line) {
    constexpr int kVectors = Lines * kLineVectors;
    const auto sum_at = [&](int i) {
      return op.sums + i / kVectors * op.sum_stride + first_line * kLinePairs + i % kVectors * S::kLanes;
    };
    Floats sums[Queries][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < Queries * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = op.adds ? S::floats(sum_at(i)) : Floats{};
    std::int64_t offsets[Lines];
#pragma GCC unroll 4
    for (int line = 0; line < Lines; ++line) offsets[line] = op.offsets[first_line + line];
    const std::int64_t stride = std::int64_t{op.factor_stride} * kFactorBytes;
    const std::int64_t step_bytes = op.step_bytes;
    const char* factors = static_cast<const char*>(op.factors);

    for (int tile = 0; tile * op.tile_steps < op.steps; ++tile) {
      const char* lines = op.tiles[tile];
      const char* ahead = op.ahead != nullptr ? op.ahead[tile] : nullptr;
      const char* const end = lines + S::min(op.tile_steps, op.steps - tile * op.tile_steps) * step_bytes;
      const auto at = [&](int v) {
        return lines + offsets[v / kLineVectors] + v % kLineVectors * (kLineBytes / kLineVectors);
      };
      do {
        if (ahead != nullptr) {
#pragma GCC unroll 4
          for (int line = 0; line < Lines; ++line) __builtin_prefetch(ahead + offsets[line], 0, 2);
          ahead += step_bytes;
        }
        if constexpr (S::kAttendsInBf16) {
          add_outer(
              sums, [&](int v) { return bf16_pairs(at(v)); },
              [&](int q) { return Words{} + S::template load<Pair>(factors + q * stride); },
              [](Words a, Words b, Floats c) { return Isa::dot(a, b, c); });
        } else {
          const auto factor = [&](int q, int half) {
            return S::all(reinterpret_cast<const float*>(factors + q * stride)[half]);
          };
          const auto fma = [](Floats a, Floats b, Floats c) { return Isa::fma(a, b, c); };
          add_outer(sums, [&](int v) { return half_of<0>(at(v)); }, [&](int q) { return factor(q, 0); }, fma);
          asm volatile("" ::
                           : "memory");  // loading the pairs again is cheaper than the registers to keep them
          add_outer(sums, [&](int v) { return half_of<1>(at(v)); }, [&](int q) { return factor(q, 1); }, fma);
        }
        factors += 2 * kFactorBytes;
        lines += step_bytes;
      } while (lines != end);
    }
#pragma GCC unroll 32
    for (int i = 0; i < Queries * kVectors; ++i) S::store(sum_at(i), sums[i / kVectors][i % kVectors]);
  }
};

}  // namespace forerun::cpu
