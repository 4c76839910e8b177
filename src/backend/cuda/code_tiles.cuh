#pragma once

#include <cstdint>

#include "backend/operands.h"
#include "base/host_memory.h"
#include "base/thread_pool.h"

namespace forerun::cuda {

// A quantised weight, in tiles of 16 outputs and one group of inputs, as a warp feeds them to mma.sync. A
// tile has a plane of 4-bit codes, or two for the halves of 8-bit codes, and then each output's step and low.
// In a gated tile, gates and the values that they gate alternate.
struct CodeView {
  static constexpr int kCols = 16;
  static constexpr int kPlaneWords = kCols * kGroupInputs / 8;

  const std::uint32_t* data;
  int groups;
  int planes;

  // A lane has four words of a plane, with 16 consecutive inputs of two neighbouring outputs. A word is one
  // step's operand: shifted by 0, 4, 8 and 12 bits, it gives the four registers.
  HOST_DEVICE static int word_of(int col, int input) { return col / 2 * 16 + input / 4; }
  HOST_DEVICE static int shift_of(int col, int input) {
    return input % 2 * 16 + input % 4 / 2 * 8 + col % 2 * 4;
  }

  HOST_DEVICE int grid_of(int col) const { return planes * kPlaneWords + col; }
  HOST_DEVICE int tile_words() const { return grid_of(kCols); }
  HOST_DEVICE const std::uint32_t* tile(int strip, int group) const {
    return data + (std::int64_t{strip} * groups + group) * tile_words();
  }
};

class CodeTiles : public Weight {
 public:
  CodeTiles(const WeightSource& source, ThreadPool& pool);

  CodeView view() const {
    return {static_cast<const std::uint32_t*>(tiles_.get()), ceil_div(inputs, kGroupInputs),
            bits_in(precision) / 4};
  }
  int strips() const { return ceil_div(gated ? 2 * cols : cols, CodeView::kCols); }  // of a group of rows
  // In the strips' order, or null.
  const float* bias() const { return static_cast<const float*>(bias_.get()); }

 private:
  Memory tiles_;
  Memory bias_;
};

}  // namespace forerun::cuda
