// Lossless 12-bit weights. A bf16 weight keeps its low byte. Its high byte becomes a nibble: the sign, and
// the distance of the other seven bits from a *base*, which each output has for every 64 inputs. A weight
// below its base is an *exception*, and is patched in before the product, so the outputs have bf16's bits.
#pragma once

#include <cstdint>

#include "backend/cuda/warp.cuh"

namespace forerun::cuda {

// A warp's part of a tile: 16 outputs of 64 inputs. A lane has eight *words* of four weights. Word j holds
// two neighbouring inputs from 8 j on, first of one output and then of the next.
struct TwelveBitSlice {
  static constexpr int kWords = 8;
  static constexpr int kHeaders = kWarp / 4;
  static constexpr std::uint32_t kCodes = 0x87878787U;   // in each byte: the sign, and the distance
  static constexpr std::uint32_t kSpilled = 0x80;        // in a header
  static constexpr std::uint32_t kMostBelowBase = 0x3f;  // of an exception in a header

  uint4 lows[2][kWarp];
  // Each has the codes of an even word, and those of the next word rotated by 4 bits. A slice whose
  // exceptions do not fit its headers is *spilled*: x and y then are the address of the lane's high bytes.
  uint4 nibbles[kWarp];
  // Low 16 bits: the bases of two outputs, which four lanes share. High 16 bits: one exception of any lane,
  // or 0. Exceptions fill the headers from the first.
  std::uint32_t headers[kHeaders];

  __device__ static std::uint32_t exception(int lane, int word, int byte, std::uint32_t below_base) {
    return (below_base << 10 | lane << 5 | word << 2 | byte) << 16;
  }
};

// The high bytes of a spilled slice.
struct SpilledSlice {
  uint4 highs[kWarp][2];
};

// One lane's high bytes of a slice. A whole warp constructs them.
class HighBytes {
 public:
  __device__ HighBytes(uint4 nibbles, std::uint32_t header) {
    const std::uint32_t bases = __byte_perm(header, 0, 0x1100);
    const std::uint32_t codes[] = {nibbles.x, nibbles.y, nibbles.z, nibbles.w};
#pragma unroll
    for (int i = 0; i < TwelveBitSlice::kWords; ++i)
      words_[i] = (__funnelshift_l(codes[i / 2], codes[i / 2], i % 2 * 4) & TwelveBitSlice::kCodes) + bases;
    if (__any_sync(kWholeWarp, (header & (0xffff0000U | TwelveBitSlice::kSpilled)) != 0)) [[unlikely]]
      __any_sync(kWholeWarp, (header & TwelveBitSlice::kSpilled) != 0) ? fetch_spilled(nibbles)
                                                                       : patch(header);
  }

  // Fills the A operand of one step of 16 inputs. `lows` has the low bytes of that half of the slice.
  __device__ void join(int step, uint4 lows, std::uint32_t (&pairs)[4]) const {
    const std::uint32_t own[] = {step % 2 == 0 ? lows.x : lows.z, step % 2 == 0 ? lows.y : lows.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = __byte_perm(own[i / 2], words_[2 * step + i / 2], i % 2 == 0 ? 0x5140 : 0x7362);
  }

 private:
  __device__ void patch(std::uint32_t header) {
#pragma unroll 1
    for (unsigned left = __ballot_sync(kWholeWarp, header >> 16 != 0); left != 0; left >>= 4) {
      const std::uint32_t exception = __shfl_sync(kWholeWarp, header, 31 - __clz(left)) >> 16;
      const std::uint32_t word = (exception >> 2 & 0xff) - 8 * lane();
      const std::uint32_t below_base = exception >> 10 << exception % 4 * 8;
#pragma unroll
      for (int i = 0; i < TwelveBitSlice::kWords; ++i) words_[i] -= word == i ? below_base : 0;
    }
  }

  __device__ void fetch_spilled(uint4 address) {
    const auto* from = reinterpret_cast<const uint4*>(std::uint64_t{address.y} << 32 | address.x);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 four = __ldg(from + i);
      words_[4 * i] = four.x, words_[4 * i + 1] = four.y, words_[4 * i + 2] = four.z,
                 words_[4 * i + 3] = four.w;
    }
  }

  std::uint32_t words_[TwelveBitSlice::kWords];
};

}  // namespace forerun::cuda
