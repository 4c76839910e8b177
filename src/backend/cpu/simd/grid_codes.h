#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Turns the grid indices of one vector of a block into codes, a byte for each. GridWords has the layout.
template <class Isa>
class GridCodes {
  using S = Simd<Isa>;
  using Words = typename Isa::Words;

 public:
  // Joins the indices' bit fields.
  [[gnu::noinline]] void unpack(const CodeWords& layout, const Pair* block) {
    const Pair* words = block + layout.scale_words * S::kLanes;
    signs_ = block + layout.grid.first_sign_word * S::kLanes;
    if (layout.grid.width == 4) return layout.grid.high_bits == 0 ? join<32, 0>(words) : join<32, 1>(words);
    switch (layout.grid.high_bits) {
      case 0:
        return join<16, 0>(words);
      case 1:
        return join<16, 1>(words);
      case 2:
        return join<16, 2>(words);
      case 3:
        return join<16, 3>(words);
      default:
        return join<16, 4>(words);
    }
  }

  // Fills `room` with a group's codes, four inputs to a word.
  [[gnu::noinline]] const Pair* spread(const CodeWords& layout, int group, Words* room) const {
    if (layout.grid.width == 4) {
      spread_rows<4, true, true>(layout, group, room);
    } else if (layout.grid.has_signs) {
      spread_rows<8, true, true>(layout, group, room);
    } else if (layout.table != nullptr) {
      spread_rows<8, false, true>(layout, group, room);
    } else {
      spread_rows<8, false, false>(layout, group, room);
    }
    return reinterpret_cast<const Pair*>(room);
  }

 private:
  // The fields of `Width` bits of a pair of indices, moved to bit `Below` of their halves.
  template <int Pairs, int Width, int Below>
  [[gnu::always_inline]] static Words fields(const Pair* words, int pair) {
    if constexpr (Width == 0) {
      return Words{};
    } else {
      const Words word = S::words(words + (Below * Pairs + pair * Width) / 16 * S::kLanes);
      const int shift = pair * Width % 16 - Below;
      return (shift < 0 ? word << -shift : word >> shift) & 0x00010001U * (((1U << Width) - 1) << Below);
    }
  }

  template <int Pairs, int High>
  [[gnu::always_inline]] void join(const Pair* __restrict words) {
#pragma GCC unroll 32
    for (int i = 0; i < Pairs; ++i) {
      const Words pairs = fields<Pairs, 8, 0>(words, i) | fields<Pairs, High & 6, 8>(words, i) |
                          fields<Pairs, High & 1, 8 + (High & 6)>(words, i);
      __builtin_memcpy(indices_[i], &pairs, sizeof pairs);
    }
  }

  // Each lane's grid row for its index i. Scalar loads beat the gather instructions on AMD's CPUs, and on
  // Intel's with the microcode against Downfall.
  [[gnu::always_inline]] static Words rows_at(const Pair* rows, const std::uint16_t (*pairs)[2 * S::kLanes],
                                              int i) {
    const std::uint16_t* own = pairs[i / 2] + i % 2;
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
      if constexpr (requires { Isa::from_lanes(rows[own[2 * Lane]]...); }) {
        return Isa::from_lanes(rows[own[2 * Lane]]...);
      } else {
        return Words{rows[own[2 * Lane]]...};
      }
    }(std::make_integer_sequence<int, S::kLanes>());
  }

  template <int Width, bool HasSigns, bool HasTable>
  [[gnu::always_inline]] void spread_rows(const CodeWords& layout, int group, Words* __restrict room) const {
    const Pair* rows = layout.grid.rows;
    const std::uint8_t* table = layout.table;
#pragma GCC unroll 1
    for (int half = 2 * group; half < 2 * group + 2; ++half) {
      const auto* pairs = indices_ + half * (16 / Width);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i, room += 2) {
        Words places = Width == 8 ? rows_at(rows, pairs, i)
                                  : rows_at(rows, pairs, 2 * i) | rows_at(rows, pairs, 2 * i + 1) << 4;
        if constexpr (HasSigns) places |= S::words(signs_ + half * S::kLanes) << (3 - i) & 0x88888888U;
        const Words low = places & 0x0f0f0f0fU;
        const Words high = places >> 4 & 0x0f0f0f0fU;
        room[0] = HasTable ? S::look_up(table, low) : low;
        room[1] = HasTable ? S::look_up(table, high) : high;
      }
    }
  }

  alignas(Words) std::uint16_t indices_[32][2 * S::kLanes];  // [pair of indices][lane][index]
  const Pair* signs_;
};

}  // namespace forerun::cpu
