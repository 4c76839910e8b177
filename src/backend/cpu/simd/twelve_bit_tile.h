#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Multiplies a tile of rows by a chunk of 12-bit weights. It widens them to bf16 in registers, on execution
// units that the products leave idle, and patches the exceptions in. The sums therefore have bf16's own bits.
template <class Isa, int WidenedPairs>
class TwelveBitTile : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  static constexpr int kVectors = Isa::kPanelVectors;

 public:
  struct Chunk {
    const Pair* panel;
    std::int64_t plane_pairs;
    int first_pair;
    int pairs;
    const Exception* exception;  // the next one; multiply() advances it
    const Exception* exceptions_end;
    Pair* widened;  // gets the chunk in bf16 for the other tiles, in planes of WidenedPairs; null if there
                    // are none
  };

  // `pass` is as in PairMatmul.
  template <int Rows = Isa::kTileRows, class Pass>
  [[gnu::noinline]] static void multiply(Chunk& given, const Pass& given_pass, int rows) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return multiply<Rows - 1>(given, given_pass, rows);
    }
    Chunk chunk = given;
    Pass pass = given_pass;
    Floats sums[Rows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = pass.sums[i / kVectors][i % kVectors];
    const Pair* words = chunk.panel + (1 + chunk.first_pair / kRunPairs * kRunWords) * S::kLanes;
    const auto pair_of_next = [&] {
      return chunk.exception != chunk.exceptions_end ? chunk.exception->input / 2 : -1;
    };
    int pair = chunk.first_pair;
    int exception_pair = pair_of_next();
    const auto step = [&](auto widen) __attribute__((always_inline)) {
      Words weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        __builtin_prefetch(__builtin_bit_cast(const void*, pass.ahead + v * chunk.plane_pairs * sizeof(Pair)),
                           0, 2);
        weights[v] = widen(words + v * chunk.plane_pairs) + S::words(chunk.panel + v * chunk.plane_pairs);
      }
      for (; __builtin_expect(pair == exception_pair, 0); ++chunk.exception, exception_pair = pair_of_next())
        patch(*chunk.exception, weights);
      if (chunk.widened != nullptr) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          __builtin_memcpy(chunk.widened + v * WidenedPairs * S::kLanes, &weights[v], sizeof(Words));
        chunk.widened += S::kLanes;
      }
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Words x = Words{} + S::template load<Pair>(pass.in + row * pass.in_stride);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Isa::dot(weights[v], x, sums[row][v]);
      }
      pass.in += sizeof(Pair);
      pass.ahead += pass.ahead_step;
      words += S::kLanes;
      ++pair;
    };
    for (int run = chunk.pairs / kRunPairs; run > 0; --run, words -= 4 * S::kLanes) {
#pragma GCC unroll 2
      for (int i = 0; i < kRunWords; ++i) step([](const Pair* at) { return own_pair(S::words(at)); });
#pragma GCC unroll 2
      for (int i = 0; i < 4; ++i) {
        step([](const Pair* at) {
          return pieced_pair(S::words(at - 12 * S::kLanes), S::words(at - 8 * S::kLanes),
                             S::words(at - 4 * S::kLanes));
        });
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i)
      pass.sums[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
    given.exception = chunk.exception;
  }

 private:
  [[gnu::always_inline]] static void patch(const Exception& exception, Words (&weights)[kVectors]) {
    alignas(64) Pair pairs[kVectors * S::kLanes];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) __builtin_memcpy(pairs + v * S::kLanes, &weights[v], sizeof(Words));
    __builtin_memcpy(reinterpret_cast<char*>(pairs + exception.col) + exception.input % 2 * 2,
                     &exception.bits, 2);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) weights[v] = S::words(pairs + v * S::kLanes);
  }
};

}  // namespace forerun::cpu
