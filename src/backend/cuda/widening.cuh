// Dequantises (*widens*) codes in shared memory to a thread's A operands for the four mma steps of a group.
// Each weight is low + step * code, rounded to bf16 and divided by kSumGain.
#pragma once

#include <cstddef>

#include "backend/cuda/low_bit_widening.cuh"

namespace forerun::cuda {

// Dequantises kInt4 and kInt8.
template <int Bits>
__device__ void widen_rounded(WarpSlice slice, int group, GroupOperands& operands) {
  const uint4 both = load_shared(slice.steps + kCodeGroups * Bits * 128);
  const std::uint32_t grids[2] = {group == 0 ? both.x : both.z, group == 0 ? both.y : both.w};
#pragma unroll
  for (int plane = 0; plane < Bits / 4; ++plane) {
    const uint4 four = load_shared(slice.codes + group * Bits * 128 + plane * 512);
    const std::uint32_t words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 64 / Bits; ++i) {
      const int pair = plane * 8 + i;
      operands[pair / 4][pair % 4] =
          fma_pairs(codes_in<Bits>(words[i * Bits / 16], i % (16 / Bits)), half_twice(grids[pair % 2], 0),
                    half_twice(grids[pair % 2], 1));
    }
  }
}

// Dequantises MXFP4.
__device__ inline void widen_floats(WarpSlice group, GroupOperands& operands) {
  constexpr std::uint32_t kFloats = 0x81c081c0U;
  const uint4 four = load_shared(group.codes);
  const std::uint32_t words[4] = {four.x, four.y, four.z, four.w};
  const std::uint32_t first_steps = group.steps + 4 * CodeLayout::kPlaneBytes;
  const std::uint32_t steps[2] = {load_shared_word(first_steps),
                                  load_shared_word(first_steps + CodeLayout::kSpanBytes)};
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const std::uint32_t word = words[step];
    const std::uint32_t floats[4] = {word & kFloats, word << 6 & kFloats,
                                     __funnelshift_r(word, word, 4) & kFloats,
                                     (word << 2 & 0x80c080c0U) | (word >> 6 & 0x01000100U)};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      operands[step][i] = multiply_pairs(floats[i], half_twice(steps[step / 2], i % 2));
  }
}

// A lane's part of a TwelveBitSlice in shared memory, with the low bytes of the first two steps.
struct TwelveBitWords {
  uint4 nibbles;
  std::uint32_t header;
  uint4 lows;

  __device__ explicit TwelveBitWords(WarpSlice slice)
      : nibbles(load_shared(slice.codes + offsetof(TwelveBitSlice, nibbles))),
        header(load_shared_word(slice.steps + offsetof(TwelveBitSlice, headers))),
        lows(load_shared(slice.codes)) {}

  __device__ static uint4 last_lows(WarpSlice slice) {
    return load_shared(slice.codes + kWarp * sizeof(uint4));
  }
};

__device__ inline void widen_twelve_bits(WarpSlice slice, GroupOperands& operands) {
  const TwelveBitWords words(slice);
  const uint4 last_lows = TwelveBitWords::last_lows(slice);
  const HighBytes highs(words.nibbles, words.header);
#pragma unroll
  for (int step = 0; step < 4; ++step) highs.join(step, step < 2 ? words.lows : last_lows, operands[step]);
}

template <Format F>
__device__ void widen_codes(const CodeLayout& layout, WarpSlice slice, int group, GroupOperands& operands) {
  if constexpr (F == Format::kCodes) {
    StoredPairs(layout, slice + group * layout.bytes).scale_into(operands);
  } else if constexpr (F == Format::kLowBits) {
    LowBitGroup(layout.low_bits, slice, group, shared_grid()).widen(operands);
  } else if constexpr (F == Format::kFloat4) {
    widen_floats(slice + group * (tile_bytes_of(F) / kTileWarps / kCodeGroups), operands);
  } else if constexpr (F == Format::kTwelveBits) {
    widen_twelve_bits(slice, operands);
  } else {
    widen_rounded<F == Format::kInt4 ? 4 : 8>(slice, group, operands);
  }
}

}  // namespace forerun::cuda
