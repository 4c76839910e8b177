#include "backend/cpu/code_words.h"

#include <algorithm>
#include <cstring>

namespace forerun::cpu {
namespace {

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

}  // namespace

CodeWords words_for(const CodeFormat& format) {
  return {format.bits, format.span, format.zero, format.table != nullptr ? format.table->data() : nullptr,
          format.words_of_group()};
}

void write_code_words(const CodeWords& layout, CodeRows row, int inputs, Pair* words, int lanes) {
  std::array<std::uint8_t, 256> places{};
  for (int i = 0; i < 16 && layout.table != nullptr; ++i) places[layout.table[i]] = i;
  for (int first = 0; first < inputs; first += kGroupSize, words += layout.group_words * lanes) {
    const int count = std::min(inputs - first, kGroupSize);
    std::array<std::uint8_t, kGroupSize> codes{};
    std::memcpy(codes.data(), row.codes + first, count);
    for (int i = 0; i < count && layout.table != nullptr; ++i) codes[i] = places[codes[i]];
    const auto fours = __builtin_bit_cast(std::array<Pair, kFours>, codes);
    std::array<Pair, kFours + kGroupSize / kLeastSpan> own{};
    for_each_field(layout.bits, [&](int four, int word, int shift, Pair mask, int below) {
      own[word] |= (fours[four] >> below & mask) << shift;
    });
    for (int span = 0; span * layout.span < count; ++span) {
      const auto [step, low] = row.grid_at(first + span * layout.span);
      if (layout.zero < 0) own[2 * layout.bits + span] = step.bits | Pair{low.bits} << 16;
      if (layout.zero >= 0) own[2 * layout.bits + span / 2] |= Pair{step.bits} << span % 2 * 16;
    }
    for (int word = 0; word < layout.group_words; ++word) words[word * lanes] = own[word];
  }
}

void read_code_words(const CodeWords& layout, const Pair* words, int lanes, int inputs, float* values) {
  for (int first = 0; first < inputs; first += kGroupSize, words += layout.group_words * lanes) {
    std::array<Pair, kFours> fours{};
    for_each_field(layout.bits, [&](int four, int word, int shift, Pair mask, int below) {
      fours[four] |= (words[word * lanes] >> shift & mask) << below;
    });
    const auto codes = __builtin_bit_cast(std::array<std::uint8_t, kGroupSize>, fours);
    const auto half = [&](int index) {
      return float_from_bits(words[(2 * layout.bits + index / 2) * lanes] >> index % 2 * 16 << 16);
    };
    for (int i = 0; i < std::min(inputs - first, kGroupSize); ++i) {
      const int code = layout.table != nullptr ? layout.table[codes[i]] : codes[i];
      const int span = i / layout.span;
      values[first + i] = layout.zero < 0 ? half(2 * span + 1) + half(2 * span) * static_cast<float>(code)
                                          : half(span) * static_cast<float>(code - layout.zero);
    }
  }
}

}  // namespace forerun::cpu
