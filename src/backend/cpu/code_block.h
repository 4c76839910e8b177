#pragma once

#include <cstdint>

#include "backend/cpu/kernels.h"
#include "ops/codes.h"

// Reads one output's block of a kCodes panel, in the layouts that CodeWords and GridWords describe. A GPU
// reads the panels with this code too.
namespace forerun::cpu {

constexpr int kFours = kGroupSize / 4;  // the words that hold a group's codes as bytes

// Calls visit(four, word, shift, mask, below) for each bit field of each four inputs: the field lies at
// `shift` in that word, under `mask`, and at bit `below` in the codes.
HOST_DEVICE void for_each_code_field(int bits, auto visit) {
  FORERUN_UNROLL
  for (int log = 3; log >= 0; --log) {
    const int width = 1 << log;
    if ((bits & width) == 0) continue;
    const int below = bits & -2 * width;
    FORERUN_UNROLL
    for (int four = 0; four < kFours; ++four)
      visit(four, 2 * below + four * width / 8, four * width % 8, 0x01010101U * ((1U << width) - 1), below);
  }
}

// Calls visit(word, shift, mask, below) likewise, for each bit field of a block's grid index i.
HOST_DEVICE void for_each_index_field(const CodeWords& layout, int i, auto visit) {
  const int count = kSuperBlock / layout.grid.width;
  const int bits = 8 + layout.grid.high_bits;
  for (int width = 8, below = 0; width > 0; below += bits & width, width /= 2) {
    if ((bits & width) == 0) continue;
    const int at = i / 2 * width;
    visit(layout.scale_words + below * count / 32 + at / 16, i % 2 * 16 + at % 16, (1U << width) - 1, below);
  }
}

// Weight i of a span is low + step * (code i - the zero point). A format has lows or a zero point.
struct SpanScale {
  float step;
  float low;
};

struct CodeBlock {
  const CodeWords& layout;
  const Pair* words;
  int lanes;  // the words lie this far apart

  // Fills `fours` with the codes of one of the block's groups, a byte each.
  HOST_DEVICE void read_codes(int group, Pair (&fours)[kFours]) const {
    layout.grid.rows != nullptr ? read_grid_rows(group, fours) : read_fields(group, fours);
    if (layout.table == nullptr) return;
    FORERUN_UNROLL
    for (Pair& four : fours) four = look_up(four);
  }

  HOST_DEVICE SpanScale scale(int span) const {
    const bool has_lows = layout.zero < 0;
    if (layout.grid.rows != nullptr) {
      const Pair factor = field(32 + 4 * span, 4);
      const float step =
          float_from_bits(word(0)) * static_cast<float>(2 * (factor & (has_lows ? 7 : 15)) + 1);
      return {step, has_lows ? step * (factor < 8 ? -0.875F : -1.125F) : 0};
    }
    const int kinds = has_lows ? 2 : 1;
    const auto value = [&](int kind) {
      const int index = span * kinds + kind;
      const int bits = layout.factor_bits;
      if (bits == 0) return float_from_bits(field(16 * index, 16) << 16);
      const auto factor = static_cast<int>(field(16 * kinds + index * bits, bits));
      const float unit = half_to_float(field(16 * kind, 16));
      return static_cast<float>(has_lows ? factor : factor - (factor >> (bits - 1) << bits)) *
             (kind == 0 ? unit : -unit);
    };
    return {value(0), has_lows ? value(1) : 0};
  }

 private:
  HOST_DEVICE Pair word(int index) const { return words[index * lanes]; }

  // `width` bits from bit `at` of the block on.
  HOST_DEVICE Pair field(int at, int width) const {
    Pair bits = word(at / 32) >> at % 32;
    if (at % 32 + width > 32) bits |= word(at / 32 + 1) << (32 - at % 32);
    return bits & ((1U << width) - 1);
  }

  HOST_DEVICE void read_fields(int group, Pair (&fours)[kFours]) const {
    const int first = layout.scale_words + group * 2 * layout.bits;
    FORERUN_UNROLL
    for (Pair& four : fours) four = 0;
    for_each_code_field(layout.bits, [&](int four, int index, int shift, Pair mask, int below) {
      fours[four] |= (word(first + index) >> shift & mask) << below;
    });
  }

  HOST_DEVICE void read_grid_rows(int group, Pair (&fours)[kFours]) const {
    const GridWords& grid = layout.grid;
    FORERUN_UNROLL
    for (int four = 0; four < kFours; ++four) {
      const int input = group * kGroupSize + 4 * four;
      Pair index = 0;
      for_each_index_field(layout, input / grid.width, [&](int own, int shift, Pair mask, int below) {
        index |= (word(own) >> shift & mask) << below;
      });
      fours[four] = grid.rows[index] >> input % grid.width & 0x0f0f0f0fU;
      if (grid.has_signs)
        fours[four] |= (word(grid.first_sign_word + input / 32) >> (input % 8 + input % 32 / 8) & 0x01010101U)
                       << 3;
    }
  }

  HOST_DEVICE Pair look_up(Pair places) const {
#ifdef __CUDA_ARCH__
    const uint4 table = *reinterpret_cast<const uint4*>(layout.table);
    const Pair nibbles = __byte_perm(places | places >> 4, 0, 0x4420);
    return __byte_perm(__byte_perm(table.x, table.y, nibbles & 0x7777),
                       __byte_perm(table.z, table.w, nibbles & 0x7777), 0x3210 | (nibbles & 0x8888) >> 1);
#else
    Pair codes = 0;
    for (int shift = 0; shift < 32; shift += 8) codes |= Pair{layout.table[places >> shift & 15]} << shift;
    return codes;
#endif
  }
};

}  // namespace forerun::cpu
