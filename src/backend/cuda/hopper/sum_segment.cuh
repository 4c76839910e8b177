// The consumers' main loop over one segment of a ring's tiles, for each kind of weight.
#pragma once

#include "backend/cuda/hopper/ring.cuh"

namespace forerun::cuda::tiled {

// Sums the next `tiles` tiles for the first 2 * Size rows. In the wide schedule, it calls meanwhile(is_last)
// once for each tile, while the tensor cores work.
template <class S, bool Paired, int Size>
__device__ void sum_segment(Ring<S, Paired>& ring, int tiles, typename S::Sum (&sums)[Size], auto meanwhile) {
  // With many rows, one tile's wgmma stays in flight while the next is issued. With few, freeing the stage
  // early is faster.
  constexpr int kPending = S::kRows > 64 ? 1 : 0;
  Barrier previous{};
  pin(sums);
  if (!Paired && S::kRows <= 64 && tiles <= ring.stages) {  // no stage is needed again
    for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
      ring.full().wait(ring.parity);
      ring.multiply(sums, tile > 0);
    }
    wgmma_wait<0>();
    return pin(sums);
  }
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    ring.full().wait(ring.parity);
    ring.multiply(sums, tile > 0);
    wgmma_wait<kPending>();
    if (tile >= kPending) ring.release(kPending == 0 ? ring.empty() : previous);
    previous = ring.empty();
    meanwhile(tile + 1 == tiles);
  }
  wgmma_wait<0>();
  pin(sums);
  if (kPending > 0) ring.release(previous);
}

// FP8 with scales by block: each tile is summed from zero and then scaled.
template <class S, bool Paired, int Size>
  requires(S::kFormat == Format::kFp8)
__device__ void sum_segment(Ring<S, Paired>& ring, int tiles, typename S::Sum (&sums)[Size], auto meanwhile) {
  float part[Size] = {};
#pragma unroll
  for (float& sum : sums) sum = 0;
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    ring.full().wait(ring.parity);
    const float2 scales = load_shared_pair(ring.weights() + kOperandBytes + threadIdx.x / 4 * sizeof(float2));
    ring.multiply(part, false);
    meanwhile(tile + 1 == tiles);
    wgmma_wait<0>();
    pin(part);
    __syncwarp();
    ring.release(ring.empty());
#pragma unroll
    for (int i = 0; i < Size; ++i) sums[i] = fmaf(part[i], i % 4 < 2 ? scales.x : scales.y, sums[i]);
  }
}

// A group's inputs as the B operands of mma.sync.
template <int Rows>
struct GroupInputs {
  uint4 b[Rows / 4];

  // `lines` are the lane's offsets for the first two steps, and for the last two.
  __device__ GroupInputs(std::uint32_t box, uint2 lines) {
#pragma unroll
    for (int i = 0; i < Rows / 4; ++i)
      b[i] = load_operands(box + i / 2 * 8 * kLineBytes + (i % 2 == 0 ? lines.x : lines.y));
  }

  __device__ void multiply(const GroupOperands& operands, float (&sums)[Rows / 2]) const {
#pragma unroll
    for (int i = 0; i < Rows / 4; ++i) {
      auto& own = reinterpret_cast<float (&)[4]>(sums[i / 2 * 4]);
      mma(own, operands[i % 2 * 2], b[i].x, b[i].y);
      mma(own, operands[i % 2 * 2 + 1], b[i].z, b[i].w);
    }
  }
};

// Widened weights with up to 16 rows: mma.sync costs far less than wgmma there, and gives the same bits.
template <class S, bool Paired, int Size>
  requires(S::kIsWidened && S::kRows <= 16)
__device__ void sum_segment(Ring<S, Paired>& ring, int tiles, typename S::Sum (&sums)[Size], auto meanwhile) {
  const auto line_at = [](int step) {
    return kept(lane() % 8 * kLineBytes + ((2 * step + lane() / 8) ^ lane() % 8) * 16);
  };
  const uint2 lines{line_at(0), line_at(2)};
  ring.with_widening([&](auto widen) {
    for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
      ring.full().wait(ring.parity);
#pragma unroll
      for (int group = 0; group < S::kBoxes; ++group) {
        const GroupInputs<S::kRows> inputs(ring.inputs() + group * ring.box_bytes(), lines);
        GroupOperands operands;
        widen(group, operands);
        inputs.multiply(operands, sums);
      }
      __syncwarp();
      ring.release(ring.empty());
      meanwhile(tile + 1 == tiles);
    }
  });
}

// Quantised weights with more rows: wgmma takes them from registers. One group is dequantised while the other
// is multiplied.
template <class S, bool Paired, int Size>
  requires(S::kHasCodes && S::kRows > 16)
__device__ void sum_segment(Ring<S, Paired>& ring, int tiles, typename S::Sum (&sums)[Size], auto meanwhile) {
  // Three blocks of 32 rows leave registers for only one group, and keep the tensor cores busy by turns.
  constexpr int kPending = S::kRows == 32 ? 0 : 1;
  Barrier previous{};
  ring.with_widening([&](auto widen) {
    GroupOperands operands[kCodeGroups];
    pin(sums);
    for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
      ring.full().wait(ring.parity);
#pragma unroll
      for (int group = 0; group < kCodeGroups; ++group) {
        widen(group, operands[group]);
        const std::uint64_t b = describe_operand(ring.inputs() + group * ring.box_bytes());
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma_from_registers<0>(sums, operands[group][step], b + 2 * step, tile + group + step > 0);
        wgmma_commit();
        wgmma_wait<kPending>();
        if (group == 0 && tile > 0) ring.release(previous);
      }
      previous = ring.empty();
      meanwhile(tile + 1 == tiles);
    }
    wgmma_wait<0>();
    pin(sums);
  });
  ring.release(previous);
}

// 12-bit weights with more rows. The registers hold the operands of only a few steps, so a tile's loads are
// spread over the steps of the tile before. With two steps in a group, that needs three stages.
template <class S, bool Paired, int Size>
  requires(S::kFormat == Format::kTwelveBits && S::kRows > 16)
__device__ void sum_segment(Ring<S, Paired>& ring, int tiles, typename S::Sum (&sums)[Size], auto meanwhile) {
  // The steps in a wgmma group, and the groups in flight: as many as the registers allow.
  constexpr int kSteps = Paired && 2 * Size != 192 ? 2 : 1;
  constexpr int kPending = !Paired && S::kRows == 128 ? 0 : 1;
  const WarpSlice own = ring.own_slice();
  GroupOperands operands;
  Barrier previous{};
  pin(sums);
  ring.full().wait(ring.parity);
  TwelveBitWords words(own + ring.inputs());
  for (int tile = 0; tile < tiles; ++tile) {
    const HighBytes highs(words.nibbles, words.header);
    const std::uint64_t b = describe_operand(ring.inputs());
    const Barrier current = ring.empty();
#pragma unroll
    for (int end = kSteps; end <= 4; end += kSteps) {
#pragma unroll
      for (int step = end - kSteps; step < end; ++step)
        highs.join(step, words.lows, operands[step]), pin(operands[step]);
      if (end == 2) words.lows = TwelveBitWords::last_lows(own + ring.inputs());
      if (end == 4 && tile + 1 < tiles) words = TwelveBitWords(own + ring.inputs());
      wgmma_fence();
#pragma unroll
      for (int step = end - kSteps; step < end; ++step)
        wgmma_from_registers<0>(sums, operands[step], b + 2 * step, tile + step > 0);
      wgmma_commit();
      if (end + kSteps == 4) {
        ring.advance();
        if (tile + 1 < tiles) ring.full().wait(ring.parity);
      }
      wgmma_wait<kPending>();
      if (end == 2 && tile > 0) ring.release(previous);
    }
    previous = current;
    meanwhile(tile + 1 == tiles);
  }
  wgmma_wait<0>();
  pin(sums);
  ring.release(previous);
}

}  // namespace forerun::cuda::tiled
