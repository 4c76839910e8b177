#include "backend/cuda/weight_tiles.cuh"

#include <algorithm>
#include <vector>

#include "backend/cuda/stream.cuh"

namespace forerun::cuda {

WeightTiles::WeightTiles(const WeightSource& source, ThreadPool& pool) : Weight(source) {
  const std::size_t strip_size = std::size_t{1} * view().depth_tiles * kTileSize;
  tiles_ = allocate_device(strip_size * groups * strips() * sizeof(Bf16));
  std::vector<float> bias(source.bias.empty() ? 0 : strips() * kTileCols);
  const int parts = gated ? 2 : 1;
  const int part_cols = kTileCols / parts;

  pool.split(groups * strips(), [&](int begin, int end) {
    std::vector<Bf16> stored(std::size_t{1} * part_cols * inputs);
    std::vector<Bf16> packed(strip_size);
    for (int strip = begin; strip < end; ++strip) {
      const int count = std::min(part_cols, cols - strip % strips() * part_cols);
      if (count < part_cols) std::ranges::fill(packed, Bf16{});
      for (int part = 0; part < parts; ++part) {
        const int first = strip / strips() * source.outputs + part * cols + strip % strips() * part_cols;
        source.read(first, count, stored.data());
        for (int col = 0; col < count; ++col) {
          if (!bias.empty()) bias[strip * kTileCols + col * parts + part] = source.bias[first + col];
          for (int input = 0; input < inputs; input += 8) {
            const Bf16* from = &stored[col * inputs + input];
            Bf16* to = &packed[TileView::offset(col * parts + part, input)];
            // The constant length makes the common copy one instruction.
            input + 8 <= inputs ? memcpy(to, from, 8 * sizeof(Bf16))
                                : memcpy(to, from, (inputs - input) * sizeof(Bf16));
          }
        }
      }
      check(cudaMemcpy(static_cast<Bf16*>(tiles_.get()) + strip * strip_size, packed.data(),
                       strip_size * sizeof(Bf16), cudaMemcpyHostToDevice),
            "to upload weights");
    }
  });
  if (!bias.empty()) {
    bias_ = allocate_device(bias.size() * sizeof(float));
    check(cudaMemcpy(bias_.get(), bias.data(), bias.size() * sizeof(float), cudaMemcpyHostToDevice),
          "to upload a bias");
  }
  check(cudaStreamSynchronize(nullptr), "to upload weights");
}

}  // namespace forerun::cuda
