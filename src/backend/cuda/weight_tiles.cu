#include "backend/cuda/weight_tiles.cuh"

#include <algorithm>
#include <vector>

#include "backend/cuda/stream.cuh"

namespace forerun::cuda {
namespace {

void put_row(const std::uint8_t* row, int size, TileView layout, int col, char* strip) {
  for (int byte = 0; byte < size; byte += 16) {
    char* to = strip + layout.offset(col, byte);
    // The constant length makes the common copy one instruction.
    byte + 16 <= size ? memcpy(to, row + byte, 16) : memcpy(to, row + byte, size - byte);
  }
}

void put_fp8_scales(const float* scales, TileView layout, int col, char* strip) {
  for (int tile = 0; tile < layout.depth_tiles; ++tile)
    memcpy(strip + tile * layout.tile_bytes + kOperandBytes + col * sizeof(float), scales + tile,
           sizeof(float));
}

}  // namespace

WeightTiles::WeightTiles(const WeightSource& source, ThreadPool& pool) : Weight(source) {
  const TileView layout = view();
  const std::size_t strip_bytes = std::size_t{1} * layout.depth_tiles * layout.tile_bytes;
  tiles_ = allocate_device(strip_bytes * groups * strips());
  std::vector<float> bias(source.bias.empty() ? 0 : strips() * kTileCols);
  std::vector<float> scales(precision == Precision::kW8A8 ? groups * strips() * kTileCols : 0);
  const int parts = gated ? 2 : 1;
  const int part_cols = kTileCols / parts;
  const int row_scales = scales_in_row(precision, inputs);

  pool.split(groups * strips(), [&](int begin, int end) {
    std::vector<Bf16> stored(std::size_t{1} * part_cols * inputs);
    auto* stored_bytes = reinterpret_cast<std::uint8_t*>(stored.data());
    std::vector<float> stored_scales(part_cols * row_scales);
    std::vector<char> packed(strip_bytes);
    for (int strip = begin; strip < end; ++strip) {
      const int count = std::min(part_cols, cols - strip % strips() * part_cols);
      if (count < part_cols) std::ranges::fill(packed, 0);
      for (int part = 0; part < parts; ++part) {
        const int first = strip / strips() * source.outputs + part * cols + strip % strips() * part_cols;
        keeps_bytes(precision) ? source.read_bytes(first, count, stored_bytes, stored_scales.data())
                               : source.read(first, count, stored.data());
        for (int i = 0; i < count; ++i) {
          const int col = i * parts + part;
          put_row(stored_bytes + i * row_bytes(), row_bytes(), layout, col, packed.data());
          if (!bias.empty()) bias[strip * kTileCols + col] = source.bias[first + i];
          if (!scales.empty()) scales[strip * kTileCols + col] = stored_scales[i];
          if (precision == Precision::kFp8)
            put_fp8_scales(&stored_scales[i * row_scales], layout, col, packed.data());
        }
      }
      check(cudaMemcpy(static_cast<char*>(tiles_.get()) + strip * strip_bytes, packed.data(), strip_bytes,
                       cudaMemcpyHostToDevice),
            "to upload weights");
    }
  });
  bias_ = copy_to_device(bias);
  scales_ = copy_to_device(scales);
  check(cudaStreamSynchronize(nullptr), "to upload weights");
}

}  // namespace forerun::cuda
