// Each struct has the layout of one of ggml's blocks of 256 weights. index(i) is its i-th grid row, and
// signs(i) has a bit for each of the 8 weights from 8 i on. The step of its group i is
// unit() * (2 * factor(i) + 1) / unit_divisor.
#include "checkpoint/iq_blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "checkpoint/iq_grids.h"

namespace forerun {
namespace iq {
namespace {

using Byte = std::uint8_t;

// IQ2's values, and IQ1_M's times 8. With one table, a matrix that fuses these types still has 4-bit codes.
constexpr CodeTable kIq2Table = around_128({8, 25, 43, 1, 7, 9, 0, 0, -8, -25, -43, -1, -7, -9, 0, 0});
constexpr CodeTable kIq3XxsTable =
    around_128({4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62});
constexpr CodeTable kIq3STable = around_128({1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15});

// Turns the text of iq_grids.h into the rows of an IqGrid. place(row, rank) is what a row stores for a value.
template <int kRows, int kWidth>
constexpr std::array<std::uint32_t, kRows> parse_rows(std::string_view text, auto place) {
  constexpr int kBits = kWidth == 8 ? 2 : 3;
  constexpr int kDigits = kWidth * kBits / 4;
  std::array<std::uint32_t, kRows> rows{};
  for (int row = 0; row < kRows; ++row) {
    const char* digits = text.data() + static_cast<std::size_t>(row * kDigits) % text.size();
    int ranks = 0;
    for (int i = 0; i < kDigits; ++i) ranks = ranks * 16 + digits[i] - (digits[i] < 'a' ? '0' : 'a' - 10);
    std::uint32_t word = 0;
    for (int i = 0; i < kWidth; ++i, ranks >>= kBits)
      word |= place(row, ranks % (1 << kBits)) << shift_in_grid_row(i);
    rows[row] = word;
  }
  return rows;
}

template <const std::string_view& kText, int kIndexBits, int kWidth>
constexpr auto kRanks =
    parse_rows<1 << kIndexBits, kWidth>(kText, [](int, std::uint32_t rank) { return rank; });

template <const std::string_view& kText, int kIndexBits, int kWidth, int kUnitDivisor>
constexpr IqGrid kSignedGrid{kRanks<kText, kIndexBits, kWidth>.data(), kIndexBits, kWidth, true,
                             kUnitDivisor};

constexpr IqGrid kIq1SGrid{kRanks<kIq1Rows, 11, 8>.data(), 11, 8, false};

// IQ1_M adds 1/8 or -1/8 to a row of -1, 0 and 1. This grid has all rows with the first, then with the
// second.
constexpr std::uint32_t kIq1MPlaces[2][3] = {{12, 3, 5}, {13, 11, 4}};
constexpr auto kIq1MRows =
    parse_rows<4096, 8>(kIq1Rows, [](int row, int rank) { return kIq1MPlaces[row / 2048][rank]; });
constexpr IqGrid kIq1MGrid{kIq1MRows.data(), 12, 8, false, 8};

// Field i of an array whose elements are filled from their lowest bits.
template <int kBits, class T>
int field(const T* array, int i) {
  constexpr int kFields = 8 * sizeof(T) / kBits;
  return array[i / kFields] >> i % kFields * kBits & ((1 << kBits) - 1);
}

// Seven stored signs imply an eighth, which makes their parity even.
int with_eighth_sign(unsigned seven) { return static_cast<int>(seven) | std::popcount(seven) % 2 << 7; }

// The signs and the factor of 32 weights.
struct SignsAndFactor {
  std::uint16_t low, high;

  int signs(int i) const { return with_eighth_sign((low | std::uint32_t{high} << 16) >> 7 * i & 127); }
  int factor() const { return high >> 12; }
};

struct Iq1S {
  static constexpr CodeFormat kFormat{.bits = 2, .span = 32, .grid = &kIq1SGrid};
  std::uint16_t half;
  Byte indices[32];
  std::uint16_t groups[8];  // four times the high bits of an index, the factor, and the sign of the 1/8

  float unit() const { return half_to_float(half); }
  int index(int i) const { return indices[i] | (groups[i / 4] >> i % 4 * 3 & 7) << 8; }
  int factor(int i) const { return groups[i] >> 12 & 7; }
  float steps_to_low(int i) const { return groups[i] >> 15 != 0 ? -1.125F : -0.875F; }
};

struct Iq1M {
  static constexpr CodeFormat kFormat{4, 16, 128, &kIq2Table, 0, &kIq1MGrid};
  Byte indices[32], high_bits[16];
  std::uint16_t factors[4];  // each has four, and then a nibble of the fp16 unit

  float unit() const {
    int half = 0;
    for (int i = 0; i < 4; ++i) half |= factors[i] >> 12 << 4 * i;
    return half_to_float(half);
  }
  int index(int i) const { return indices[i] | field<4>(high_bits, i) << 8; }
  int factor(int i) const { return factors[i / 4] >> i % 4 * 3 & 7; }
};

struct Iq2Xxs {
  static constexpr CodeFormat kFormat{4, 32, 128, &kIq2Table, 0, &kSignedGrid<kIq2XxsRows, 8, 8, 8>};
  std::uint16_t half;
  struct {
    Byte indices[4];
    SignsAndFactor rest;
  } groups[8];

  float unit() const { return half_to_float(half); }
  int index(int i) const { return groups[i / 4].indices[i % 4]; }
  int signs(int i) const { return groups[i / 4].rest.signs(i % 4); }
  int factor(int i) const { return groups[i].rest.factor(); }
};

struct Iq2Xs {
  static constexpr CodeFormat kFormat{4, 16, 128, &kIq2Table, 0, &kSignedGrid<kIq2XsRows, 9, 8, 8>};
  std::uint16_t half, indices_and_signs[32];
  Byte factors[8];

  float unit() const { return half_to_float(half); }
  int index(int i) const { return indices_and_signs[i] & 511; }
  int signs(int i) const { return with_eighth_sign(indices_and_signs[i] >> 9); }
  int factor(int i) const { return field<4>(factors, i); }
};

struct Iq2S {
  static constexpr CodeFormat kFormat{4, 16, 128, &kIq2Table, 0, &kSignedGrid<kIq2SRows, 10, 8, 8>};
  std::uint16_t half;
  Byte indices[32], sign_bits[32], high_bits[8], factors[8];

  float unit() const { return half_to_float(half); }
  int index(int i) const { return indices[i] | field<2>(high_bits, i) << 8; }
  int signs(int i) const { return sign_bits[i]; }
  int factor(int i) const { return field<4>(factors, i); }
};

struct Iq3Xxs {
  static constexpr CodeFormat kFormat{4, 32, 128, &kIq3XxsTable, 0, &kSignedGrid<kIq3XxsRows, 8, 4, 4>};
  std::uint16_t half;
  Byte indices[64];
  SignsAndFactor groups[8];

  float unit() const { return half_to_float(half); }
  int index(int i) const { return indices[i]; }
  int signs(int i) const { return groups[i / 4].signs(i % 4); }
  int factor(int i) const { return groups[i].factor(); }
};

struct Iq3S {
  static constexpr CodeFormat kFormat{4, 32, 128, &kIq3STable, 0, &kSignedGrid<kIq3SRows, 9, 4, 1>};
  std::uint16_t half;
  Byte indices[64], high_bits[8], sign_bits[32], factors[4];

  float unit() const { return half_to_float(half); }
  int index(int i) const { return indices[i] | field<1>(high_bits, i) << 8; }
  int signs(int i) const { return sign_bits[i]; }
  int factor(int i) const { return field<4>(factors, i); }
};

template <class Block>
void decode_codes(const Block& block, CodeRows out) {
  constexpr IqGrid kGrid = *Block::kFormat.grid;
  for (int first = 0; first < kSuperBlock; first += kGrid.width) {
    const int index = block.index(first / kGrid.width);
    std::fill_n(out.indices + first / kLeastGridWidth, kGrid.width / kLeastGridWidth, index);
    const std::uint32_t row = kGrid.rows[index];
    int signs = 0;
    if constexpr (kGrid.has_signs) signs = block.signs(first / 8) >> first % 8;
#pragma GCC unroll 8
    for (int i = 0; i < kGrid.width; ++i) {
      const int place = (row >> shift_in_grid_row(i) & 15) | (signs >> i & 1) << 3;
      if constexpr (Block::kFormat.zero < 0) {
        out.codes[first + i] = place;
      } else {
        out.codes[first + i] = (*Block::kFormat.table)[place];
      }
    }
  }
}

template <class Block>
void decode_scales(const Block& block, CodeRows out) {
  const float unit = block.unit() / Block::kFormat.grid->unit_divisor;
  for (int i = 0; i < kSuperBlock / kLeastSpan; ++i) {
    const int group = i * kLeastSpan / Block::kFormat.span;
    out.units[i] = bits_of(unit);
    out.steps[i] = unit * static_cast<float>(2 * block.factor(group) + 1);
    if constexpr (Block::kFormat.zero < 0) {
      out.lows[i] = block.steps_to_low(group) * out.steps[i];
    } else {
      out.lows[i] = -Block::kFormat.zero * out.steps[i];
    }
  }
}

template <class Block>
constexpr BlockCoding coding(std::string_view type) {
  return {type, Block::kFormat, [](std::span<const Byte> bytes, CodeRows out) {
            for (std::size_t at = 0; at < bytes.size(); at += sizeof(Block), out = out.from(kSuperBlock)) {
              Block block;
              std::memcpy(&block, &bytes[at], sizeof block);
              decode_codes(block, out);
              decode_scales(block, out);
            }
          }};
}

constexpr std::array kCodings{coding<Iq1S>("IQ1_S"),   coding<Iq1M>("IQ1_M"), coding<Iq2Xxs>("IQ2_XXS"),
                              coding<Iq2Xs>("IQ2_XS"), coding<Iq2S>("IQ2_S"), coding<Iq3Xxs>("IQ3_XXS"),
                              coding<Iq3S>("IQ3_S")};

}  // namespace
}  // namespace iq

std::span<const BlockCoding> iq_codings() { return iq::kCodings; }

}  // namespace forerun
