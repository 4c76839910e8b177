#pragma once

#include <cstdint>

#include "backend/operands.h"
#include "base/host_memory.h"
#include "base/thread_pool.h"

namespace forerun::cuda {

// A tile holds kTileDepth inputs of kTileCols outputs, just as the tensor cores read it from shared memory,
// so that loading it is one flat copy. In a gated tile, gates and the values that they gate alternate.
constexpr int kTileCols = 128;
constexpr int kTileDepth = 64;
constexpr int kTileSize = kTileCols * kTileDepth;

// The tiles of a strip, all with the same outputs, follow one another.
struct TileView {
  const Bf16* data;
  int depth_tiles;

  // Where a strip keeps the 8 inputs from `input` on, with the 128-byte swizzle. A thread gets the sums of
  // lines i and i + 8 of every 16, so those hold neighbouring outputs.
  HOST_DEVICE static int offset(int col, int input) {
    const int line = col / 16 * 16 + col % 2 * 8 + col % 16 / 2;
    return input / kTileDepth * kTileSize + line * kTileDepth + (input % kTileDepth / 8 ^ line % 8) * 8;
  }
  HOST_DEVICE const Bf16* strip(int index) const {
    return data + std::int64_t{index} * depth_tiles * kTileSize;
  }
};

class WeightTiles : public Weight {
 public:
  WeightTiles(const WeightSource& source, ThreadPool& pool);

  TileView view() const { return {static_cast<const Bf16*>(tiles_.get()), ceil_div(inputs, kTileDepth)}; }
  int strips() const { return ceil_div(cols, gated ? kTileCols / 2 : kTileCols); }  // of a group
  const float* bias() const {
    return static_cast<const float*>(bias_.get());
  }  // in the strips' order, or null

 private:
  Memory tiles_;
  Memory bias_;
};

}  // namespace forerun::cuda
