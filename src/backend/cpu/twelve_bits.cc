#include "backend/cpu/twelve_bits.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace forerun::cpu {
namespace {

// Explicit SIMD, since every weight passes through here before the first token.
using Eight [[gnu::vector_size(16)]] = std::int16_t;
using EightBits [[gnu::vector_size(16)]] = std::uint16_t;

Eight eight_at(const Bf16* values) {
  Eight eight;
  std::memcpy(&eight, values, sizeof eight);
  return eight;
}

// The least magnitude that the 11 bits reach, given that they must reach the largest weight.
std::int16_t base_of(const Bf16* values, int inputs) {
  Eight tops{};
  for (int i = 0; i < inputs; i += 8) {
    const Eight sizes = eight_at(values + i) & 0x7fff;
    tops = tops < sizes ? sizes : tops;
  }
  const int top = std::ranges::max(__builtin_bit_cast(std::array<std::int16_t, 8>, tops));
  return static_cast<std::int16_t>(std::max(top - kTwelveBitRange, 0));
}

}  // namespace

void write_twelve_bits(const Bf16* values, int inputs, Pair* words, int lanes, int col,
                       std::vector<Exception>& exceptions) {
  const std::int16_t base = base_of(values, inputs);
  *words = 0x10001U * base;
  words += lanes;
  for (int first = 0; first < inputs; first += 2 * kRunPairs) {
    EightBits codes[4];
    Eight misfits{};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Eight eight = eight_at(values + first + 8 * i);
      const Eight above = (eight & 0x7fff) - base;
      misfits |= above;
      codes[i] = __builtin_bit_cast(EightBits, above & kTwelveBitRange) |
                 (__builtin_bit_cast(EightBits, eight) & 0x8000);
    }
    const EightBits spread = codes[3];
    const EightBits spares[3] = {spread << 11, spread << 7, (spread << 3 & 0x3800) | (spread >> 1 & 0x4000)};
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {
      const auto four = __builtin_bit_cast(std::array<Pair, 4>, codes[i] | (spares[i] & 0x7800));
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j, words += lanes) *words = four[j];
    }
    const auto signs = __builtin_bit_cast(std::array<std::uint64_t, 2>, misfits);
    if (((signs[0] | signs[1]) & 0x8000800080008000U) == 0) continue;
    for (int i = first; i < first + 2 * kRunPairs; ++i) {
      if ((values[i].bits & 0x7fff) < base)
        exceptions.push_back({i, static_cast<std::uint16_t>(col), values[i].bits});
    }
  }
}

void read_twelve_bits(const Pair* words, int lanes, int inputs, float* values) {
  for (int pair = 0; pair < inputs / 2; ++pair) {
    const int place = pair % kRunPairs;
    const Pair* at = words + (1 + pair / kRunPairs * kRunWords + place) * lanes;
    const Pair both =
        words[0] +
        (place < kRunWords ? own_pair(*at) : pieced_pair(at[-12 * lanes], at[-8 * lanes], at[-4 * lanes]));
    values[2 * pair] = float_from_bits(both << 16);
    values[2 * pair + 1] = float_from_bits(both & 0xffff0000U);
  }
}

}  // namespace forerun::cpu
