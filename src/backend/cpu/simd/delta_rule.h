#pragma once

#include <bit>

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// The kernels of Gated DeltaNet and Mamba-2. A lane has one column of the state, which is stored as
// [strip][key element][column].
template <class Isa>
struct DeltaRule : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;

  static float convolve(const Convolution& conv) {
    Floats squares{};
    S::for_each_vector(conv.count, [&](int i, auto count) {
      const auto read = [&](const float* row) { return S::some_floats(row + conv.first + i, count); };
      Floats sum = conv.biases != nullptr ? read(conv.biases) : Floats{};
      for (int back = 0; back < kMaxTaps && conv.tokens[back] != nullptr; ++back)
        sum = Isa::fma(read(conv.filters + back * conv.channels), read(conv.tokens[back]), sum);
      sum /= 1.0F + S::exp(-sum);
      squares = Isa::fma(sum, sum, squares);
      __builtin_memcpy(conv.out + i, &sum, count() * sizeof(float));
    });
    return S::sum_of(squares);
  }

  static void run_chunk(const DeltaChunk& chunk) {
    const Factors factors(chunk);
    for (int col = 0; col < chunk.value_stride; col += kStripCols) {
      const float* strip = chunk.state + col * chunk.key_stride;
      solve_strip(chunk, factors, strip, col);
      if (chunk.folded != nullptr) fold_strip(chunk, factors, strip, col);
    }
  }

 private:
  static constexpr int kVectors = kStripCols / S::kLanes;
  // The rows that fit in registers.
  static constexpr int kTile = std::bit_floor(1U * Isa::kTileRows * Isa::kPanelVectors / kVectors);
  using StripRow = Floats[kVectors];

  // What all strips of a head share.
  struct Factors {
    float decays[kDeltaChunk];                      // g_i
    float to_end[kDeltaChunk];                      // g_last / g_j
    float key_weights[kDeltaChunk][kDeltaChunk];    // -(g_i / g_j)(k_i . k_j)
    float query_weights[kDeltaChunk][kDeltaChunk];  // (g_i / g_j)(q_i . k_j)

    explicit Factors(const DeltaChunk& chunk) {
      float logs[kDeltaChunk] = {};
      for (int i = 0; i < chunk.count; ++i) logs[i] = (i > 0 ? logs[i - 1] : 0) + chunk.tokens[i].factors[0];
      for (int j = 0; j < kDeltaChunk; j += S::kLanes) {
        S::store(decays + j, decay_of(S::floats(logs + j)));
        S::store(to_end + j, decay_of(logs[chunk.count - 1] - S::floats(logs + j)));
      }
      for (int i = chunk.known; i < chunk.count; ++i) {
        const DeltaToken& token = chunk.tokens[i];
        float since[kDeltaChunk];
        for (int j = 0; j <= i; j += S::kLanes) S::store(since + j, decay_of(logs[i] - S::floats(logs + j)));
        for (int j = 0; j < i && chunk.erases; ++j) key_weights[i][j] = -since[j] * dot(chunk, token.key, j);
        for (int j = 0; j <= i && token.out != nullptr; ++j)
          query_weights[i][j] = since[j] * dot(chunk, token.query, j);
      }
    }
  };

  // Tiny decays become zero, since their products could be subnormal, which is slow.
  static Floats decay_of(Floats log) { return log < -50.0F ? Floats{} : S::exp(log); }

  static float dot(const DeltaChunk& chunk, const float* vector, int token) {
    Floats sum{};
    for (int i = 0; i < chunk.key_stride; i += S::kLanes)
      sum = Isa::fma(S::floats(vector + i), S::floats(chunk.tokens[token].key + i), sum);
    return S::sum_of(sum);
  }

  // Calls visit.operator()<Rows>(first) for tiles that cover the rows from `first` to `end`.
  template <int Rows = kTile>
  [[gnu::always_inline]] static void for_each_tile(int first, int end, auto visit) {
    for (; first + Rows <= end; first += Rows) visit.template operator()<Rows>(first);
    if constexpr (Rows > 1) for_each_tile<Rows / 2>(first, end, visit);
  }

  // sums[row] += left(row, i) * right[i], for each i below `depth` in order.
  template <int Rows>
  [[gnu::always_inline]] static void add_products(StripRow (&sums)[Rows], auto left, const float* right,
                                                  int stride, int depth) {
    for (int i = 0; i < depth; ++i, right += stride) {
#pragma GCC unroll 32
      for (int k = 0; k < Rows * kVectors; ++k) {
        Floats& sum = sums[k / kVectors][k % kVectors];
        sum = Isa::fma(S::all(left(k / kVectors, i)), S::floats(right + k % kVectors * S::kLanes), sum);
      }
    }
  }

  // Computes the updates and outputs of the tokens that are not known yet.
  static void solve_strip(const DeltaChunk& chunk, const Factors& factors, const float* strip, int col) {
    const float*
        vectors[2 * kDeltaChunk];  // each token's key if it erases, and its query if it has an output
    int count = 0;
    for (int i = chunk.known; i < chunk.count; ++i) {
      if (chunk.erases) vectors[count++] = chunk.tokens[i].key;
      if (chunk.tokens[i].out != nullptr) vectors[count++] = chunk.tokens[i].query;
    }
    StripRow recalled[2 * kDeltaChunk];
    for_each_tile(0, count, [&]<int Rows>(int first) {
      StripRow sums[Rows] = {};
      add_products(
          sums, [&](int row, int i) { return vectors[first + row][i]; }, strip, kStripCols, chunk.key_stride);
#pragma GCC unroll 32
      for (int k = 0; k < Rows * kVectors; ++k)
        recalled[first + k / kVectors][k % kVectors] = sums[k / kVectors][k % kVectors];
    });
    float* updates = chunk.updates + col;
    const StripRow* next = recalled;
    for (int i = chunk.known; i < chunk.count; ++i) {
      const DeltaToken& token = chunk.tokens[i];
      StripRow sums[1];
      const auto add_updates = [&](const float* weights, int depth, float gain, float* to) {
        add_products(sums, [&](int, int j) { return weights[j]; }, updates, chunk.value_stride, depth);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) S::store(to + v * S::kLanes, sums[0][v] * gain);
      };
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[0][v] = S::floats(token.value + col + v * S::kLanes);
        if (chunk.erases) sums[0][v] -= (*next)[v] * factors.decays[i];
      }
      if (chunk.erases) ++next;
      add_updates(factors.key_weights[i], chunk.erases ? i : 0, token.factors[1],
                  updates + i * chunk.value_stride);
      if (token.out == nullptr) continue;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[0][v] = (*next)[v] * factors.decays[i];
      ++next;
      add_updates(factors.query_weights[i], i + 1, 1, token.out + col);
    }
  }

  static void fold_strip(const DeltaChunk& chunk, const Factors& factors, const float* strip, int col) {
    alignas(64) float decayed[kDeltaChunk][kStripCols];
    for (int j = 0; j < kDeltaChunk; ++j) {
      for (int i = 0; i < kStripCols; i += S::kLanes)
        S::store(decayed[j] + i,
                 S::floats(chunk.updates + j * chunk.value_stride + col + i) * factors.to_end[j]);
    }
    float* folded = chunk.folded + col * chunk.key_stride;
    for_each_tile(0, chunk.key_stride, [&]<int Rows>(int first) {
      StripRow sums[Rows];
#pragma GCC unroll 32
      for (int k = 0; k < Rows * kVectors; ++k)
        sums[k / kVectors][k % kVectors] =
            S::floats(strip + first * kStripCols + k * S::kLanes) * factors.decays[kDeltaChunk - 1];
      add_products(
          sums, [&](int row, int j) { return chunk.tokens[j].key[first + row]; }, decayed[0], kStripCols,
          kDeltaChunk);
#pragma GCC unroll 32
      for (int k = 0; k < Rows * kVectors; ++k)
        S::store(folded + first * kStripCols + k * S::kLanes, sums[k / kVectors][k % kVectors]);
    });
  }
};

}  // namespace forerun::cpu
