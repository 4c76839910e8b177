#pragma once

#include "backend/cuda/warp.cuh"
#include "ops/operands.h"

namespace forerun::cuda {

// Dequantises eight elements of an int8 KV cache to bf16.
__device__ inline uint4 widen_piece(uint2 codes, float scale) {
  const std::uint32_t factors = pack_pair(scale, scale);
  const auto pair = [factors](std::uint32_t four, int bytes) {
    const std::uint32_t halves = __byte_perm(four, 0, bytes);
    return fma_pairs(fma_pairs(above_128<0x80>(halves), 0xbf80bf80U, above_128<0x7f>(halves)), factors, 0);
  };
  return {pair(codes.x, 0x4140), pair(codes.x, 0x4342), pair(codes.y, 0x4140), pair(codes.y, 0x4342)};
}

// Keys, values or queries in shared memory, as the tensor cores read them: each is a swizzled line of 8
// pieces of 8 elements. If they are wider than 64, the lines with their second halves follow.
template <int Count, int Width>
struct Lines {
  static constexpr int kPieces = Width / 8;
  static constexpr int kHalfBytes = Count * 128;
  static constexpr int kBytes = Count * Width * sizeof(Bf16);

  std::uint32_t base;

  __device__ std::uint32_t at(int line, int piece) const {
    return base + piece / 8 * kHalfBytes + line * 128 + (piece % 8 ^ line % 8) * 16;
  }

  __device__ void put(int line, int piece, uint4 pairs) const { store_shared(at(line, piece), pairs); }

  // The mma's B operands for 16 keys and 16 elements: words x and y serve the first 8 keys, z and w the rest.
  __device__ uint4 as_keys(int key, int element) const {
    return load_operands(at(key + lane() % 8 + lane() / 16 * 8, element / 8 + lane() / 8 % 2));
  }

  // The transposed B operands for 16 values and 16 elements: x and y serve the first 8 elements.
  __device__ uint4 as_values(int key, int element) const {
    return load_transposed(at(key + lane() % 16, element / 8 + lane() / 16));
  }
};

}  // namespace forerun::cuda
