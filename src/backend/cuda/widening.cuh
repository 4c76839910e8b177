// Dequantises (*widens*) codes in shared memory to a thread's A operands for the four mma steps of a group.
// Each weight is low + step * code, rounded to bf16. This work and the gaps between kernels, not memory,
// bound an int4 decode step.
#pragma once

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

// Converts the low `Bits` of both halves of a word to a pair of bf16. The bit trick adds 128, or 256 for 8
// bits, which `shift` undoes.
template <int Bits>
__device__ std::uint32_t numbers_of(std::uint32_t codes,
                                    std::uint32_t shift = Bits < 8 ? 0xc300c300U : 0xc380c380U) {
  if constexpr (Bits < 8) {
    return add_pairs(above_128<(1U << Bits) - 1>(codes), shift);
  } else {
    return add_pairs(above_128<0x7f>(codes), add_pairs(above_128<0x80>(codes), shift));
  }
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
          fma_pairs(numbers_of<Bits>(words[i * Bits / 16] >> i * Bits % 16), half_twice(grids[pair % 2], 0),
                    half_twice(grids[pair % 2], 1));
    }
  }
}

// A lane's codes of one group in a CodeLayout, as bf16 pairs, less the format's zero point if it has one.
class StoredPairs {
 public:
  __device__ StoredPairs(const CodeLayout& layout, WarpSlice group) : layout_(layout), group_(group) {
    if (layout.has_bytes()) {
      layout.has_table ? look_up()
                       : read_field<8>([](std::uint32_t& pair, std::uint32_t codes) { pair = codes; });
#pragma unroll
      for (std::uint32_t& pair : pairs_) pair = numbers_of<8>(pair, layout.shift);
      return;
    }
    if (layout.bits == 4) {
      lift_field<4>();
    } else if (layout.bits > 4) {
      lift_field<4>();
      layout.bits == 6 ? add_field<2, 4>() : add_field<1, 4>();
    } else {
      lift_field<2>();
      if (layout.bits == 3) add_field<1, 2>();
    }
#pragma unroll
    for (std::uint32_t& pair : pairs_) pair = add_pairs(pair, layout.shift);
  }

  __device__ void scale_into(GroupOperands& operands) const {
    const std::uint32_t first_lows = group_.steps + layout_.spans * CodeLayout::kSpanBytes;
    std::uint32_t steps = 0;
    std::uint32_t lows = 0;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step % 2 == 0 || layout_.spans == 4) {
        steps = load_shared_word(group_.steps + layout_.quarter_steps[step]);
        if (layout_.zero < 0) lows = load_shared_word(first_lows + layout_.quarter_steps[step]);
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

  template <int Width>
  __device__ void lift_field() {
    read_field<Width>(
        [](std::uint32_t& pair, std::uint32_t codes) { pair = above_128<(1U << Width) - 1>(codes); });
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
      for (int i = 0; i < 4; ++i) pairs_[4 * index + i] = __byte_perm(firsts, seconds, 0x400 + 0x101 * i);
    }
  }

  const CodeLayout& layout_;
  WarpSlice group_;
  std::uint32_t pairs_[CodeLayout::kPairs];
};

// Dequantises MXFP4, except for the factor CodeLayout::kFloatSumGain, which the epilogue applies.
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

template <Format F>
__device__ void widen_codes(const CodeLayout& layout, WarpSlice slice, int group, GroupOperands& operands) {
  if constexpr (F == Format::kCodes) {
    StoredPairs(layout, slice + group * layout.bytes).scale_into(operands);
  } else if constexpr (F == Format::kFloat4) {
    widen_floats(slice + group * (tile_bytes_of(F) / kTileWarps / kCodeGroups), operands);
  } else {
    widen_rounded<bits_in(F)>(slice, group, operands);
  }
}

}  // namespace forerun::cuda
