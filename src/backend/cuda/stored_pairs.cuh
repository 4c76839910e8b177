// Reads codes from a tile in shared memory, in the order of a thread's A operands.
#pragma once

#include "backend/cuda/weight_tiles.cuh"

namespace forerun::cuda {

using GroupOperands = std::uint32_t[4][4];

// Where a lane's codes and steps start, in its warp's part of a tile in shared memory. For kLowBits, `steps`
// is the start of that part, and LowBitGroup adds the offsets.
struct WarpSlice {
  std::uint32_t codes;
  std::uint32_t steps;

  template <Format F>
  __device__ static WarpSlice at(std::uint32_t start) {
    if (F == Format::kLowBits) return {start + lane() * 4, start};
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

  __device__ std::uint32_t operator[](int pair) const { return pairs_[pair]; }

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

}  // namespace forerun::cuda
