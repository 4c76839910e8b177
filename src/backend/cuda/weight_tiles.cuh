#pragma once

#include <cstdint>

#include "backend/operands.h"
#include "base/host_memory.h"
#include "base/thread_pool.h"

namespace forerun::cuda {

// A tile holds kLineBytes of each of kTileCols outputs, just as the tensor cores read them from shared
// memory, so that loading it is one flat copy. In FP8, each output's scale follows. In a gated tile, gates
// and the values that they gate alternate.
constexpr int kTileCols = 128;
constexpr int kLineBytes = 128;
constexpr int kOperandBytes = kTileCols * kLineBytes;
static_assert(kLineBytes == kFp8Inputs);

HOST_DEVICE constexpr int tile_bytes_of(Precision precision) {
  return kOperandBytes + (precision == Precision::kFp8 ? kTileCols * static_cast<int>(sizeof(float)) : 0);
}

// The tiles of a strip, all with the same outputs, follow one another.
struct TileView {
  const char* data;
  int depth_tiles;
  int tile_bytes;

  // Where a strip keeps an output's 16 bytes from `byte` on, with the 128-byte swizzle. A thread gets the
  // sums of lines i and i + 8 of every 16, so those hold neighbouring outputs.
  HOST_DEVICE int offset(int col, int byte) const {
    const int line = col / 16 * 16 + col % 2 * 8 + col % 16 / 2;
    return byte / kLineBytes * tile_bytes + line * kLineBytes + (byte % kLineBytes / 16 ^ line % 8) * 16;
  }
  HOST_DEVICE const char* strip(int index) const {
    return data + std::int64_t{index} * depth_tiles * tile_bytes;
  }
};

// In bf16, W8A8 or FP8.
class WeightTiles : public Weight {
 public:
  WeightTiles(const WeightSource& source, ThreadPool& pool);

  TileView view() const {
    return {static_cast<const char*>(tiles_.get()), ceil_div(row_bytes(), kLineBytes),
            tile_bytes_of(precision)};
  }
  int row_bytes() const { return inputs * bits_in(precision) / 8; }
  int strips() const { return ceil_div(cols, gated ? kTileCols / 2 : kTileCols); }  // of a group
  // In the strips' order, or null.
  const float* bias() const { return static_cast<const float*>(bias_.get()); }
  const float* scales() const { return static_cast<const float*>(scales_.get()); }  // of W8A8

 private:
  Memory tiles_;
  Memory bias_;
  Memory scales_;
};

}  // namespace forerun::cuda
