#pragma once

#include <deque>
#include <memory>

#include "backend/cuda/stream.cuh"
#include "backend/cuda/weight_tiles.cuh"
#include "base/thread_pool.h"

namespace forerun::cuda {

// Loads weights. The host's threads only read rows into pinned memory, and the GPU quantises and packs them.
class Packer {
 public:
  Packer(int threads, int device);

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

  ThreadPool pool_;
  std::deque<Lane> lanes_;
};

}  // namespace forerun::cuda
