#pragma once

#include "backend/cuda/stream.cuh"
#include "backend/cuda/weight_tiles.cuh"

namespace forerun::cuda {

// A strip as the WeightSource gives it: kTileCols rows, the gates first, and then their scales. Rows that do
// not exist are zeros.
struct Stored {
  char* data;
  int inputs;
  int row_bytes;
  int row_scales;  // 0 for bf16; for codes, a step and a low for each kLeastSpan
  bool gated;

  HOST_DEVICE std::size_t bytes() const { return kTileCols * (row_bytes + sizeof(float) * row_scales); }
  HOST_DEVICE Stored strip(int index) const {
    return {data + index * bytes(), inputs, row_bytes, row_scales, gated};
  }
  HOST_DEVICE int place_of(int col) const { return gated ? col % 2 * (kTileCols / 2) + col / 2 : col; }
  HOST_DEVICE char* row(int col) const { return data + place_of(col) * row_bytes; }
  HOST_DEVICE float* scales(int col) const {
    return reinterpret_cast<float*>(data + kTileCols * row_bytes) + place_of(col) * row_scales;
  }
};

// Where a 12-bit weight keeps its spilled slices. `count` goes on past the capacity.
struct SpillArea {
  SpilledSlice* slices;
  unsigned capacity;
  unsigned* count;
};

struct PackArgs {
  Stored stored;
  TileView tiles;
  int first_strip;
  float* scales;  // receives each output's first scale, for W8A8 and FP8
  SpillArea spills;

  __device__ int strip() const { return first_strip + static_cast<int>(blockIdx.y); }
  __device__ char* tile() const {
    return const_cast<char*>(tiles.strip(strip())) + blockIdx.x * tiles.tile_bytes();
  }
};

// Packs `strips` stored strips, which are on the GPU, into their tiles.
void pack_tiles(Stream& stream, const PackArgs& args, int strips);

}  // namespace forerun::cuda
