#include "backend/cpu/grid_words.h"

#include <array>
#include <cmath>

#include "backend/cpu/code_block.h"

namespace forerun::cpu {
namespace {

using GridBlock = std::array<Pair, 28>;  // the size of the largest, IQ3_S

int sign_word(const CodeWords& layout, int input) { return layout.grid.first_sign_word + input / 32; }
int shift_of_sign(int input) { return shift_in_grid_row(input) + input % 32 / 8; }

GridBlock grid_block_of(const CodeWords& layout, CodeRows row) {
  GridBlock block{row.units[0]};
  const float unit = float_from_bits(row.units[0]);
  for (int span = 0; span < kSuperBlock / layout.span && unit != 0; ++span) {
    const CodeRows own = row.from(span * layout.span);
    Pair factor = std::lrint(*own.steps / unit) / 2;
    if (layout.zero < 0 && *own.lows / *own.steps < -1) factor |= 8;
    block[1 + span / 8] |= factor << span % 8 * 4;
  }
  for (int i = 0; i < kSuperBlock / layout.grid.width; ++i) {
    const Pair index = *row.from(i * layout.grid.width).indices;
    for_each_index_field(layout, i, [&](int word, int shift, Pair mask, int below) {
      block[word] |= (index >> below & mask) << shift;
    });
  }
  for (int first = 0; first < kSuperBlock && layout.grid.has_signs; first += 32) {
    Pair signs = 0;
#pragma GCC unroll 32
    for (int i = 0; i < 32; ++i) signs |= Pair{row.codes[first + i] < layout.zero} << shift_of_sign(i);
    block[sign_word(layout, first)] = signs;
  }
  return block;
}

}  // namespace

CodeWords grid_words_for(const CodeFormat& format) {
  const IqGrid& grid = *format.grid;
  const int scale_words = 1 + kSuperBlock / format.span / 8;
  const int first_sign_word = scale_words + kSuperBlock / grid.width * grid.index_bits / 32;
  return {.bits = format.bits,
          .span = format.span,
          .zero = format.zero,
          .table = format.table != nullptr ? format.table->data() : nullptr,
          .block_groups = kMaxBlockGroups,
          .scale_words = scale_words,
          .block_words = first_sign_word + (grid.has_signs ? kSuperBlock / 32 : 0),
          .grid = {grid.rows, grid.width, grid.index_bits - 8, grid.has_signs, first_sign_word}};
}

void write_grid_words(const CodeWords& layout, CodeRows row, int inputs, Pair* words, int lanes) {
  for (int first = 0; first < inputs; first += kSuperBlock) {
    const GridBlock block = grid_block_of(layout, row.from(first));
    for (int word = 0; word < layout.block_words; ++word, words += lanes) *words = block[word];
  }
}

}  // namespace forerun::cpu
