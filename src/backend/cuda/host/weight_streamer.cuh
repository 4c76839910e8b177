#pragma once

#include <array>
#include <deque>
#include <span>

#include "backend/cuda/host/host_weight.cuh"

namespace forerun::cuda {

// Multiplies weights that are in host memory on the GPU. A second stream copies them in, a *piece* of some
// groups at a time, and goes on with the next layer's while the GPU does other work.
class WeightStreamer {
 public:
  explicit WeightStreamer(Stream& stream);
  ~WeightStreamer();
  WeightStreamer(const WeightStreamer&) = delete;
  WeightStreamer& operator=(const WeightStreamer&) = delete;

  static std::size_t bytes_for(std::size_t group_bytes, int groups);
  void make_room_for(const HostWeight& weight);
  std::size_t bytes() const { return kBuffers * buffer_bytes_; }

  // Multiplies weights[0]. The others are expected next, in that order.
  void multiply(std::span<HostWeight* const> weights, CodedProduct product);
  // Drops the pieces that were copied ahead. Call it when a weight or its cache changes.
  void discard() { ahead_.clear(); }
  void finish() const { cudaStreamSynchronize(copies_); }

 private:
  static constexpr int kBuffers = 3;

  struct Buffer {
    Memory memory;
    cudaEvent_t filled = nullptr;
    cudaEvent_t read = nullptr;
  };
  struct Piece {
    const HostWeight* weight;
    int first;
    int end;
    const Buffer* buffer;
    GroupWords words;
  };

  void copy_piece(const HostWeight& weight, int first);

  Stream& stream_;
  cudaStream_t copies_ = nullptr;
  std::array<Buffer, kBuffers> buffers_;
  std::size_t buffer_bytes_ = 0;
  std::size_t copied_ = 0;  // pieces so far
  std::deque<Piece> ahead_;
};

}  // namespace forerun::cuda
