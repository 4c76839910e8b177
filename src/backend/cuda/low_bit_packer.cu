#include "backend/cuda/low_bit_packer.cuh"

#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "backend/cuda/weight_tiles.cuh"

namespace forerun::cuda {
namespace {

using Kind = LowBitLayout::Kind;

std::uint32_t place_in(const IqGrid& grid, int row, int i) {
  return grid.rows[row] >> shift_in_grid_row(i) & 15;
}

int factor_of(float scale, float unit) { return unit != 0 ? static_cast<int>(std::lrint(scale / unit)) : 0; }

template <int Bits>
HOST_DEVICE void pack_planes(const std::uint8_t* codes, int col, std::uint32_t* words) {
  const CodeLayout layout = CodeLayout::of(Bits, kLeastSpan, 0);
  for (int input = 0; input < kGroupInputs; ++input) {
    layout.for_each_field(col, input, [&](int word, int shift, std::uint32_t mask, int below) {
      words[word] |= (codes[input] >> below & mask) << shift;
    });
  }
}

// A lane's word of signs has four bytes, for two neighbouring inputs of two outputs. A byte has the signs of
// every eighth input from there on, with the first in its top bit.
void pack_signs(const std::uint8_t* codes, int zero, int col, std::uint32_t* plane) {
  for (int i = 0; i < 8; ++i) {
    std::uint32_t signs = 0;
    for (int input = i; input < kGroupInputs; input += 8) signs = 2 * signs + (codes[input] < zero ? 1 : 0);
    plane[col % 16 / 2 * 4 + i / 2] |= signs << (col % 2 * 16 + i % 2 * 8);
  }
}

}  // namespace

LowBitPacker::LowBitPacker(const CodeFormat& format) : format_(format) {
  LowBitLayout& own = layout_;
  int zero = 0;
  own.unit_gain = step_gain(false, 0);
  if (format.grid == nullptr) {
    const bool has_lows = format.zero < 0;
    own.kind = has_lows ? Kind::kTwoBits : Kind::kThreeBits;
    own.planes = format.bits;
    own.factor_bits = format.factor_bits * (has_lows ? 2 : 1);
    own.factor_gain = 1;
    own.factor_offset = has_lows ? 0 : -static_cast<float>(1 << (format.factor_bits - 1));
    zero = std::max(format.zero, 0);
  } else {
    format.grid->has_signs ? describe_grid() : describe_shifted_grid();
    own.grid_rows = static_cast<int>(grid_.size());
    own.high_bits = std::countr_zero(grid_.size()) - 8;
    own.choice_at = own.high_bits * LowBitLayout::kOwnedInputs / format.grid->width;
    own.factor_at[0] = own.choice_at + (own.kind != Kind::kShifted ? 0 : 1 + 3 * own.choice_stride);
    own.factor_gain = 2;
    own.factor_offset = 1;
    own.unit_gain /= format.grid->unit_divisor;
    zero = own.kind == Kind::kShifted ? LowBitLayout::kShiftedZero : 0;
  }
  own.factor_at[1] = own.factor_at[0] + (format.span == kLeastSpan ? own.factor_bits : 0);
  own.field_bits = round_up(own.factor_at[1] + own.factor_bits, 2);  // keeps slices aligned to 16 bytes
  own.minus_zeros = 0x80008000U | zero * 0x10001U;
  FORERUN_CHECK(own.slice_bytes() <= LowBitLayout::kMaxSliceBytes);
}

void LowBitPacker::describe_grid() {
  const IqGrid& grid = *format_.grid;
  layout_.kind = grid.width == 8 ? Kind::kEights : Kind::kFours;
  layout_.planes = 8 / grid.width + 1;
  layout_.factor_bits = 4;
  grid_.resize(1 << grid.index_bits);
  for (int row = 0; row < std::ssize(grid_); ++row) {
    for (int i = 0; i < grid.width; ++i) grid_[row] |= place_in(grid, row, i) << 4 * i;
  }
  for (int place = 0; place < 8; ++place)
    layout_.codes[place / 4] |= ((*format_.table)[place] - format_.zero) << place % 4 * 8;
}

// IQ1_S chooses between its two sets of values by the low. IQ1_M's grid has all rows with the first set, and
// then all with the second.
void LowBitPacker::describe_shifted_grid() {
  const IqGrid& grid = *format_.grid;
  const bool has_lows = format_.zero < 0;
  layout_.kind = Kind::kShifted;
  layout_.planes = 1;
  layout_.factor_bits = 3;
  layout_.choice_stride = has_lows ? 0 : 1;
  if (has_lows) layout_.unit_gain /= 8;
  grid_.resize(LowBitLayout::kMaxGridRows);
  const auto eighths = [&](int row, int i, int choice) -> int {
    if (has_lows) return 8 * static_cast<int>(place_in(grid, row, i)) - 7 - 2 * choice;
    return (*format_.table)[place_in(grid, row + choice * LowBitLayout::kMaxGridRows, i)] - format_.zero;
  };
  for (int row = 0; row < std::ssize(grid_); ++row) {
    for (int i = 0; i < grid.width; ++i) grid_[row] |= (eighths(row, i, 0) + 7) / 8 << 4 * i;
    FORERUN_CHECK(eighths(row, 0, 1) == eighths(row, 0, 0) - 2);
  }
  for (int place = 0; place < 8; ++place)
    layout_.codes[place / 4] |= (LowBitLayout::kShiftedZero + place % 4 * 8 - 7 - place / 4 * 2)
                                << place % 4 * 8;
}

std::uint32_t LowBitPacker::stored_unit(CodeRows own) const {
  if (format_.grid == nullptr) return *own.units;
  return __half_as_ushort(__float2half(float_from_bits(*own.units) * format_.grid->unit_divisor));
}

std::uint32_t LowBitPacker::factor(CodeRows own) const {
  if (format_.grid != nullptr) return factor_of(*own.steps, float_from_bits(*own.units)) / 2;
  const int of_step = factor_of(*own.steps, half_to_float(*own.units));
  if (format_.zero >= 0) return of_step - static_cast<int>(layout_.factor_offset);
  return of_step | factor_of(-*own.lows, half_to_float(*own.units >> 16)) << format_.factor_bits;
}

// Puts the indices' low bytes in the owner's `word` of the first planes. Returns their part of its field.
std::uint32_t LowBitPacker::add_indices(CodeRows owned, std::uint32_t* word) const {
  const int width = format_.grid->width;
  std::uint32_t field = 0;
  for (int i = 0; i < LowBitLayout::kOwnedInputs / width; ++i) {
    const std::uint32_t index = *owned.from(i * width).indices;
    word[i / 4 * kWarp] |= (index & 255) << i % 4 * 8;
    field |= index % grid_.size() >> 8 << i * layout_.high_bits;
    field |= index / grid_.size() << (layout_.choice_at + i);
  }
  if (format_.zero < 0 && std::abs(*owned.lows) > std::abs(*owned.steps)) field |= 1U << layout_.choice_at;
  return field;
}

void LowBitPacker::pack_group(CodeRows group, int col, std::uint32_t* words) const {
  if (layout_.kind == Kind::kTwoBits) pack_planes<2>(group.codes, col, words);
  if (layout_.kind == Kind::kThreeBits) pack_planes<3>(group.codes, col, words);
  if (format_.grid != nullptr && format_.grid->has_signs)
    pack_signs(group.codes, format_.zero, col, words + (layout_.planes - 1) * kWarp);
  for (int first = 0; first < kGroupInputs; first += LowBitLayout::kOwnedInputs) {
    const int owner = LowBitLayout::owner(col, first);
    std::uint64_t field = format_.grid != nullptr ? add_indices(group.from(first), words + owner) : 0;
    for (int i = 0; i < 2; ++i) field |= factor(group.from(first + i * kLeastSpan)) << layout_.factor_at[i];
    const int bit = owner * layout_.field_bits;
    std::uint32_t* word = words + layout_.planes * kWarp + bit / 32;
    field <<= bit % 32;
    word[0] |= static_cast<std::uint32_t>(field);
    word[1] |= static_cast<std::uint32_t>(field >> 32);
  }
}

void LowBitPacker::pack_row(CodeRows row, int inputs, int col, char* strip) const {
  for (int tile = 0; tile < inputs / kLineBytes; ++tile, row = row.from(kLineBytes)) {
    char* slice = strip + std::int64_t{tile * kTileWarps + col / 16} * layout_.slice_bytes();
    for (int group = 0; group < kCodeGroups; ++group)
      pack_group(row.from(group * kGroupInputs), col,
                 reinterpret_cast<std::uint32_t*>(slice + group * layout_.group_bytes()));
    const std::uint32_t unit = stored_unit(row);
    std::memcpy(slice + kCodeGroups * layout_.group_bytes() + col % 16 * layout_.unit_bytes(), &unit,
                layout_.unit_bytes());
  }
}

}  // namespace forerun::cuda
