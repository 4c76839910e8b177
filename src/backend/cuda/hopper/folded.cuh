#pragma once

#include "backend/cuda/attention.cuh"

namespace forerun::cuda {

constexpr int kFoldThreads = 256;  // two warpgroups

// The scratch that a block needs to fold `Width` elements of each thread's lines.
template <int Width>
constexpr int kFoldQuads = kFoldThreads * Width / 8;

static_assert(kFoldQuads<kHopperTiledHeadDim> * 4 == kTileLines * kMaxHeadDim, "see fold_scratch_bytes()");

// The segments of a warp's lines so far. The registers hold only the current one, so the others are folded in
// memory. A thread reads only what it wrote.
template <int Width>
class Folded {
 public:
  // `own` is this thread's first of the block's kFoldQuads. The softmaxes come before the first segment.
  __device__ explicit Folded(float4* own, Softmax first = {}, Softmax second = {})
      : own_(own), softmax_{first, second} {}

  __device__ void add(const RunningMix<Width>& segment) {
    fold_in(segment, [&](int i, float4 sum) { own_[i * kFoldThreads] = sum; });
    is_empty_ = false;
  }

  // Replaces the last segment with the result.
  __device__ void finish(RunningMix<Width>& last) {
    fold_in(last, [&](int i, float4 sum) {
      last.values[i][0] = sum.x, last.values[i][1] = sum.y, last.values[i][2] = sum.z,
      last.values[i][3] = sum.w;
    });
    last.softmax[0] = softmax_[0];
    last.softmax[1] = softmax_[1];
  }

 private:
  __device__ void fold_in(const RunningMix<Width>& segment, auto keep) {
    constexpr int kAtOnce = Width % 64 == 0 ? 8 : Width / 16;  // loads in flight
    const Fold first(softmax_[0], segment.softmax[0]);
    const Fold second(softmax_[1], segment.softmax[1]);
    if (is_empty_) {
#pragma unroll
      for (int i = 0; i < Width / 8; ++i) {
        const float* next = segment.values[i];
        keep(i, {next[0] * first.new_share, next[1] * first.new_share, next[2] * second.new_share,
                 next[3] * second.new_share});
      }
      return;
    }
#pragma unroll
    for (int start = 0; start < Width / 8; start += kAtOnce) {
      float4 old[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) old[i] = own_[(start + i) * kFoldThreads];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* next = segment.values[start + i];
        keep(start + i, {first(old[i].x, next[0]), first(old[i].y, next[1]), second(old[i].z, next[2]),
                         second(old[i].w, next[3])});
      }
    }
  }

  float4* own_;
  Softmax softmax_[2];
  bool is_empty_ = true;
};

}  // namespace forerun::cuda
