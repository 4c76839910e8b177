#pragma once

#include <deque>
#include <memory>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/stream.cuh"
#include "backend/cuda/weight_tiles.cuh"
#include "base/thread_pool.h"

namespace forerun::cuda {

// Loads weights. The host's threads only read rows into pinned memory, and the GPU quantises and packs them.
// Only the low-bit formats are packed on the host.
class Packer {
 public:
  Packer(int threads, int device, TwelveBits twelve_bits);

  // Assumes that packing in 12 bits succeeds where pack() tries it.
  std::size_t packed_bytes(const WeightSource& source) const;
  std::unique_ptr<WeightTiles> pack(const WeightSource& source);

 private:
  // One upload thread's stream and staging buffers.
  struct Lane {
    Stream stream;
    std::size_t bytes = 0;
    Memory pinned;
    Memory staged;

    explicit Lane(int device) : stream(device) {}
    void reserve(std::size_t wanted);
  };

  bool tries_twelve_bits(const WeightSource& source) const;
  // Allocates and fills the weight's tiles. Returns false if too many 12-bit slices spill.
  bool upload_tiles(const WeightSource& source, Format format, WeightTiles& weight);
  void upload_low_bits(const WeightSource& source, WeightTiles& weight);

  ThreadPool pool_;
  TwelveBits twelve_bits_;
  std::deque<Lane> lanes_;
  Memory spill_count_;
};

}  // namespace forerun::cuda
