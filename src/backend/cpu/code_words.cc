#include "backend/cpu/code_words.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/cpu/grid_words.h"
#include "base/views.h"

namespace forerun::cpu {
namespace {

static_assert(kSuperBlock == kMaxBlockGroups * kGroupSize);

constexpr int kFours = kGroupSize / 4;

// Calls visit(four, word, shift, mask, below) for each bit field of each four inputs: the field lies at
// `shift` in that word, under `mask`, and at bit `below` in the codes.
void for_each_field(int bits, auto visit) {
  for (int width = 8, word = 0, below = 0; width > 0; width /= 2) {
    if ((bits & width) == 0) continue;
    for (int four = 0; four < kFours; ++four)
      visit(four, word + four * width / 8, four * width % 8, 0x01010101U * ((1U << width) - 1), below);
    word += 2 * width;
    below += width;
  }
}

// A block's scales, as a stream of bits that is written or read in order.
class ScaleBits {
 public:
  void put(std::uint32_t value, int width) {
    const std::uint64_t field = std::uint64_t{value & ((1U << width) - 1)} << at_ % 32;
    words[at_ / 32] |= static_cast<Pair>(field);
    words[at_ / 32 + 1] |= static_cast<Pair>(field >> 32);
    at_ += width;
  }

  int take(int width, bool is_signed = false) {
    const std::uint64_t two = words[at_ / 32] | std::uint64_t{words[at_ / 32 + 1]} << 32;
    const auto value = static_cast<int>(two >> at_ % 32 & ((1U << width) - 1));
    at_ += width;
    return is_signed && value >> (width - 1) != 0 ? value - (1 << width) : value;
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

// Turns a block's `count` codes into weights.
void apply_scales(const CodeWords& layout, ScaleBits scales, int count, float* values) {
  const bool has_lows = layout.zero < 0;
  const bool has_factors = layout.factor_bits > 0;
  const float step_unit = has_factors ? half_to_float(scales.take(16)) : 0;
  const float low_unit = has_factors && has_lows ? -half_to_float(scales.take(16)) : 0;
  const auto take = [&](float unit) {
    return has_factors ? unit * static_cast<float>(scales.take(layout.factor_bits, !has_lows))
                       : float_from_bits(Pair{1} * scales.take(16) << 16);
  };
  for (int first = 0; first < count; first += layout.span) {
    const float step = take(step_unit);
    const float low = has_lows ? take(low_unit) : 0;
    for (int i = first; i < std::min(first + layout.span, count); ++i)
      values[i] = low + step * (values[i] - static_cast<float>(std::max(layout.zero, 0)));
  }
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
    for_each_field(layout.bits, [&](int four, int word, int shift, Pair mask, int below) {
      own[word] |= (fours[four] >> below & mask) << shift;
    });
    append(own, 2 * layout.bits);
  }
}

void read_code_words(const CodeWords& layout, const Pair* words, int lanes, int inputs, float* values) {
  if (layout.grid.rows != nullptr) return read_grid_words(layout, words, lanes, inputs, values);
  for (int start = 0, end = 0; start < inputs; start = end) {
    end = std::min(start + layout.block_groups * kGroupSize, inputs);
    ScaleBits scales;
    for (int word = 0; word < layout.scale_words; ++word, words += lanes) scales.words[word] = *words;
    for (int first = start; first < end; first += kGroupSize, words += 2 * layout.bits * lanes) {
      std::array<Pair, kFours> fours{};
      for_each_field(layout.bits, [&](int four, int word, int shift, Pair mask, int below) {
        fours[four] |= (words[word * lanes] >> shift & mask) << below;
      });
      const auto codes = __builtin_bit_cast(std::array<std::uint8_t, kGroupSize>, fours);
      for (int i = 0; i < std::min(end - first, kGroupSize); ++i)
        values[first + i] = layout.table != nullptr ? layout.table[codes[i]] : codes[i];
    }
    apply_scales(layout, scales, end - start, values + start);
  }
}

}  // namespace forerun::cpu
