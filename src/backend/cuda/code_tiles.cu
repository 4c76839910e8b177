#include "backend/cuda/code_tiles.cuh"

#include <algorithm>
#include <vector>

#include "backend/cuda/stream.cuh"
#include "backend/quantize.h"

namespace forerun::cuda {
namespace {

void put_group(const WeightGroup& group, CodeView layout, int col, std::uint32_t* tile) {
  for (int plane = 0; plane < layout.planes; ++plane) {
    for (int input = 0; input < kGroupInputs; ++input)
      tile[plane * CodeView::kPlaneWords + CodeView::word_of(col, input)] |=
          (group.codes[input] >> 4 * plane & 15U) << CodeView::shift_of(col, input);
  }
  tile[layout.grid_of(col)] = group.step.bits | std::uint32_t{group.low.bits} << 16;
}

}  // namespace

CodeTiles::CodeTiles(const WeightSource& source, ThreadPool& pool) : Weight(source) {
  const CodeView layout = view();
  const std::size_t strip_words = std::size_t{1} * layout.groups * layout.tile_words();
  std::vector<std::uint32_t> packed(groups * strips() * strip_words);
  std::vector<float> bias(source.bias.empty() ? 0 : strips() * CodeView::kCols);
  const int parts = gated ? 2 : 1;
  const int part_cols = CodeView::kCols / parts;
  pool.split(groups * strips(), [&](int begin, int end) {
    std::vector<Bf16> stored(std::size_t{1} * part_cols * inputs);
    for (int piece = begin * parts; piece < end * parts; ++piece) {
      const int strip = piece / parts;
      const int first =
          strip / strips() * source.outputs + piece % parts * cols + strip % strips() * part_cols;
      const int count = std::min(part_cols, cols - strip % strips() * part_cols);
      source.read(first, count, stored.data());
      for (int i = 0; i < count; ++i) {
        const int col = i * parts + piece % parts;
        if (!bias.empty()) bias[strip * CodeView::kCols + col] = source.bias[first + i];
        for (int group = 0; group < layout.groups; ++group)
          put_group(quantize(&stored[i * inputs], inputs, group, precision), layout, col,
                    &packed[strip * strip_words + group * layout.tile_words()]);
      }
    }
  });
  tiles_ = copy_to_device(packed);
  bias_ = copy_to_device(bias);
  check(cudaStreamSynchronize(nullptr), "to upload weights");
}

}  // namespace forerun::cuda
