#include "backend/cpu/code_words.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/cpu/code_block.h"
#include "backend/cpu/grid_words.h"
#include "base/views.h"

namespace forerun::cpu {
namespace {

static_assert(kSuperBlock == kMaxBlockGroups * kGroupSize);

// A block's scales, as a stream of bits that is written in order.
class ScaleBits {
 public:
  void put(std::uint32_t value, int width) {
    const std::uint64_t field = std::uint64_t{value & ((1U << width) - 1)} << at_ % 32;
    words[at_ / 32] |= static_cast<Pair>(field);
    words[at_ / 32 + 1] |= static_cast<Pair>(field >> 32);
    at_ += width;
  }

  std::array<Pair, 6> words{};  // one more than any format needs

 private:
  int at_ = 0;
};

// The scales of the block that starts at `row` and has `count` inputs.
ScaleBits scales_of(const CodeWords& layout, CodeRows row, int count) {
  ScaleBits scales;
  const bool has_lows = layout.zero < 0;
  if (layout.factor_bits == 0) {
    for (int first = 0; first < count; first += layout.span) {
      const auto [step, low] = row.grid_at(first);
      scales.put(step.bits, 16);
      if (has_lows) scales.put(low.bits, 16);
    }
    return scales;
  }
  const auto put_factor = [&](float value, std::uint16_t half) {
    const float unit = half_to_float(half);
    scales.put(unit != 0 ? std::lrint(value / unit) : 0, layout.factor_bits);
  };
  scales.put(row.units[0], 16);
  if (has_lows) scales.put(row.units[0] >> 16, 16);
  for (int i = 0; i < count / kLeastSpan; i += layout.span / kLeastSpan) {
    put_factor(row.steps[i], row.units[0]);
    if (has_lows) put_factor(-row.lows[i], row.units[0] >> 16);
  }
  return scales;
}

}  // namespace

CodeWords words_for(const CodeFormat& format) {
  if (format.grid != nullptr) return grid_words_for(format);
  const int groups = format.factor_bits > 0 ? kMaxBlockGroups : 1;
  const int bits_of_steps = format.factor_bits > 0 ? 16 + kSuperBlock / format.span * format.factor_bits
                                                   : kGroupSize / format.span * 16;
  const int scale_words = ceil_div((format.zero < 0 ? 2 : 1) * bits_of_steps, 32);
  return {.bits = format.bits,
          .span = format.span,
          .zero = format.zero,
          .table = format.table != nullptr ? format.table->data() : nullptr,
          .factor_bits = format.factor_bits,
          .block_groups = groups,
          .scale_words = scale_words,
          .block_words = scale_words + groups * 2 * format.bits};
}

void write_code_words(const CodeWords& layout, CodeRows row, int inputs, Pair* words, int lanes) {
  if (layout.grid.rows != nullptr) return write_grid_words(layout, row, inputs, words, lanes);
  std::array<std::uint8_t, 256> places{};
  for (int i = 0; i < 16 && layout.table != nullptr; ++i) places[layout.table[i]] = i;
  const auto append = [&](const auto& own, int count) {
    for (int word = 0; word < count; ++word, words += lanes) *words = own[word];
  };
  const int block = layout.block_groups * kGroupSize;
  for (int first = 0; first < inputs; first += kGroupSize) {
    if (first % block == 0)
      append(scales_of(layout, row.from(first), std::min(inputs - first, block)).words, layout.scale_words);
    const int count = std::min(inputs - first, kGroupSize);
    std::array<std::uint8_t, kGroupSize> codes{};
    std::memcpy(codes.data(), row.codes + first, count);
    for (int i = 0; i < count && layout.table != nullptr; ++i) codes[i] = places[codes[i]];
    const auto fours = __builtin_bit_cast(std::array<Pair, kFours>, codes);
    std::array<Pair, kFours> own{};
    for_each_code_field(layout.bits, [&](int four, int word, int shift, Pair mask, int below) {
      own[word] |= (fours[four] >> below & mask) << shift;
    });
    append(own, 2 * layout.bits);
  }
}

void read_code_words(const CodeWords& layout, const Pair* words, int lanes, int inputs, float* values) {
  for (int first = 0; first < inputs; first += kGroupSize) {
    const int group = first / kGroupSize % layout.block_groups;
    const CodeBlock block{
        layout, words + first / kGroupSize / layout.block_groups * layout.block_words * lanes, lanes};
    Pair fours[kFours];
    block.read_codes(group, fours);
    const auto codes = __builtin_bit_cast(std::array<std::uint8_t, kGroupSize>, fours);
    for (int start = 0; start < kGroupSize; start += layout.span) {
      const auto [step, low] = block.scale((group * kGroupSize + start) / layout.span);
      for (int i = start; i < std::min(start + layout.span, inputs - first); ++i)
        values[first + i] = low + step * static_cast<float>(codes[i] - std::max(layout.zero, 0));
    }
  }
}

}  // namespace forerun::cpu
