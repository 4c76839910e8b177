// The arithmetic of RMSNorm, which the norm kernel and the matmuls that compute their own norm share. Eight
// neighbouring lanes take a *chunk* of 64 columns, and the chunks' sums of squares are added in a fixed
// order.
#pragma once

#include "backend/cuda/warp.cuh"

namespace forerun::cuda {

constexpr int kChunkLanes = 8;
constexpr int kChunkCols = 8 * kChunkLanes;

// One lane's eight columns of a chunk.
struct Octet {
  float at[8] = {};

  // Quads from `cols` on are zeros.
  __device__ static Octet of(const float* row, int first, int cols) {
    const float4 a = first < cols ? *reinterpret_cast<const float4*>(row + first) : float4{};
    const float4 b = first + 4 < cols ? *reinterpret_cast<const float4*>(row + first + 4) : float4{};
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  // A whole warp calls it.
  __device__ float chunk_squares() const {
    float squares = 0;
#pragma unroll
    for (const float value : at) squares = fmaf(value, value, squares);
    return warp_sum<kChunkLanes>(squares);
  }

  // Only the first `count` exist. The others become zeros, even if the factor is not finite.
  __device__ Octet normed(float factor, const Octet& scale, int count) const {
    Octet result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.at[i] = i < count ? at[i] * factor * scale.at[i] : 0;
    return result;
  }

  __device__ uint4 in_bf16() const {
    return {pack_pair(at[0], at[1]), pack_pair(at[2], at[3]), pack_pair(at[4], at[5]),
            pack_pair(at[6], at[7])};
  }
};

// The inverse RMS of a row, from its chunk_squares(). A whole warp calls it.
__device__ inline float inverse_rms_of(const float* chunk_squares, int cols, float epsilon) {
  constexpr int kAtOnce = 8;  // loads in flight
  float squares = 0;
#pragma unroll 1
  for (int first = 0; first * kChunkCols < cols; first += kAtOnce * kChunkLanes) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int chunk = first + i * kChunkLanes + lane() % kChunkLanes;
      squares += chunk * kChunkCols < cols ? chunk_squares[chunk] : 0;
    }
  }
  return rsqrtf(__fdividef(warp_sum<kChunkLanes>(squares), static_cast<float>(cols)) + epsilon);
}

}  // namespace forerun::cuda
