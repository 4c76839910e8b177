// Dequantises (*widens*) codes in shared memory to a thread's A operands for the four mma steps of a group.
// Each weight is low + step * code, rounded to bf16 and divided by kSumGain.
#pragma once

#include <cstddef>

#include "backend/cuda/weight_tiles.cuh"

namespace forerun::cuda {

using GroupOperands = std::uint32_t[4][4];

// Where a lane's codes and steps start, in its warp's part of a tile in shared memory.
struct WarpSlice {
  std::uint32_t codes;
  std::uint32_t steps;

  template <Format F>
  __device__ static WarpSlice at(std::uint32_t start) {
    return {start + lane() * (F == Format::kCodes ? 4 : 16),
            start + lane() / 4 * (F == Format::kInt4 || F == Format::kInt8 ? 16 : 4)};
  }
  __device__ WarpSlice operator+(std::uint32_t bytes) const { return {codes + bytes, steps + bytes}; }
};

// The codes of pair `index` of a word with 4-bit or 8-bit codes, as bf16 subnormals.
template <int Bits>
__device__ std::uint32_t codes_in(std::uint32_t word, int index) {
  if constexpr (Bits == 8) return __byte_perm(word, 0, index == 0 ? 0x4240 : 0x4341);
  return word >> index / 2 * 8 & (index % 2 == 0 ? 0x000f000fU : 0x00f000f0U);
}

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

// A lane's codes of one group in a CodeLayout, as pairs of bf16 subnormals.
class StoredPairs {
 public:
  __device__ StoredPairs(const CodeLayout& layout, WarpSlice group) : layout_(layout), group_(group) {
    if (layout.has_table) {
      look_up();
    } else if (layout.bits == 8) {
      take_codes<8>();
    } else if (layout.bits == 4) {
      take_codes<4>();
    } else if (layout.bits > 4) {
      take_field<4>();
      layout.bits == 6 ? add_field<2, 4>() : add_field<1, 4>();
    } else {
      take_field<2>();
      if (layout.bits == 3) add_field<1, 2>();
    }
  }

  __device__ void scale_into(GroupOperands& operands) const {
    const std::uint32_t first_lows = group_.steps + layout_.spans * CodeLayout::kSpanBytes;
    std::uint32_t steps = 0;
    std::uint32_t lows = 0;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step % 2 == 0 || layout_.spans == 4) {
        steps = load_shared_word(group_.steps + layout_.quarter_steps[step]);
        lows = layout_.zero < 0 ? load_shared_word(first_lows + layout_.quarter_steps[step])
                                : multiply_pairs(steps, layout_.minus_zeros);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        operands[step][i] =
            fma_pairs(pairs_[4 * step + i], half_twice(steps, i % 2), half_twice(lows, i % 2));
    }
  }

 private:
  __device__ std::uint32_t plane(int index) const {
    return load_shared_word(group_.codes + index * CodeLayout::kPlaneBytes);
  }

  // Calls use(pair, a word whose halves have its field from bit `Below` on).
  template <int Width, int Below = 0, class Use>
  __device__ void read_field(Use use) {
#pragma unroll
    for (int index = 0; index < Width; ++index) {
      const std::uint32_t word = plane(Below + index);
#pragma unroll
      for (int i = 0; i < 16 / Width; ++i)
        use(pairs_[index * 16 / Width + i], __funnelshift_r(word, word, i * Width - Below));
    }
  }

  template <int Bits>
  __device__ void take_codes() {
#pragma unroll
    for (int index = 0; index < Bits; ++index) {
      const std::uint32_t word = plane(index);
#pragma unroll
      for (int i = 0; i < 16 / Bits; ++i) pairs_[index * 16 / Bits + i] = codes_in<Bits>(word, i);
    }
  }

  template <int Width>
  __device__ void take_field() {
    read_field<Width>(
        [](std::uint32_t& pair, std::uint32_t codes) { pair = codes & ((1U << Width) - 1) * 0x10001U; });
  }

  template <int Width, int Below>
  __device__ void add_field() {
    read_field<Width, Below>([](std::uint32_t& pair, std::uint32_t codes) {
      pair = masked_into<((1U << Width) - 1) << Below>(codes, pair);
    });
  }

  // Codebook lookup. __byte_perm picks among only 8 bytes, so each index's fourth bit chooses between two
  // such picks.
  __device__ void look_up() {
    const auto four_codes = [table = layout_.table](std::uint32_t places) {
      return __byte_perm(__byte_perm(table[0], table[1], places & 0x7777),
                         __byte_perm(table[2], table[3], places & 0x7777), 0x3210 | (places & 0x8888) >> 1);
    };
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const std::uint32_t word = plane(index);
      const std::uint32_t firsts = four_codes(word);
      const std::uint32_t seconds = four_codes(word >> 16);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs_[4 * index + i] = __byte_perm(firsts, seconds, 0x400 + 0x101 * i) & 0x00ff00ffU;
    }
  }

  const CodeLayout& layout_;
  WarpSlice group_;
  std::uint32_t pairs_[CodeLayout::kPairs];
};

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
  } else if constexpr (F == Format::kFloat4) {
    widen_floats(slice + group * (tile_bytes_of(F) / kTileWarps / kCodeGroups), operands);
  } else if constexpr (F == Format::kTwelveBits) {
    widen_twelve_bits(slice, operands);
  } else {
    widen_rounded<F == Format::kInt4 ? 4 : 8>(slice, group, operands);
  }
}

}  // namespace forerun::cuda
