#pragma once

#include <cstdint>
#include <memory>

#include "backend/cuda/code_layout.cuh"
#include "backend/cuda/twelve_bits.cuh"
#include "base/host_memory.h"

// Weights are packed in *tiles*. A tile holds some inputs of kTileCols outputs, so arranged that loading it
// is one flat copy. Each of 8 warps takes 16 outputs, and a thread two neighbours. In a gated tile, gates and
// the values that they gate alternate.
//
// In bf16, W8A8 and FP8, an output has a line, just as the tensor cores read it from shared memory. In FP8,
// each output's scale follows the lines. Quantised codes lie in the order in which each thread dequantises
// them, and a warp's codes are followed by their steps and lows. For kCodes, see CodeLayout, for
// kLowBits, LowBitLayout, and for kTwelveBits, TwelveBitSlice.
namespace forerun::cuda {

constexpr int kTileCols = 128;
constexpr int kTileWarps = 8;
constexpr int kLineBytes = 128;
constexpr int kOperandBytes = kTileCols * kLineBytes;
constexpr int kCodeGroups = 2;   // in a tile
constexpr int kMaxSegments = 8;  // of split-K: the largest portable cluster
// The tensor cores keep only about 14 bits of an FP8 sum, so none runs over more tiles than this.
constexpr int kMaxFp8Tiles = 16;
static_assert(kLineBytes == kFp8Inputs && kLineBytes == kCodeGroups * kGroupInputs);

// The layouts of tiles, each with its own matmul kernels. The first six are those of Precision. kFloat4 is
// kCodes in MXFP4, and kFp8ByOutput is kFp8 whose scales do not change along the inputs, so the epilogue can
// apply them. kTwelveBits has the values of kBf16 in less memory, and kLowBits those of GGUF's smallest
// types.
enum class Format { kBf16, kInt8, kInt4, kW8A8, kFp8, kCodes, kFloat4, kFp8ByOutput, kTwelveBits, kLowBits };

HOST_DEVICE constexpr Format format_of(Precision precision) { return static_cast<Format>(precision); }
static_assert(format_of(Precision::kBf16) == Format::kBf16 && format_of(Precision::kInt8) == Format::kInt8 &&
              format_of(Precision::kInt4) == Format::kInt4 && format_of(Precision::kW8A8) == Format::kW8A8 &&
              format_of(Precision::kFp8) == Format::kFp8 && format_of(Precision::kCodes) == Format::kCodes);

HOST_DEVICE constexpr bool is_fp8(Format format) {
  return format == Format::kFp8 || format == Format::kFp8ByOutput;
}

HOST_DEVICE constexpr bool is_lossless(Format format) {
  return format == Format::kBf16 || format == Format::kTwelveBits;
}

HOST_DEVICE constexpr bool has_codes(Format format) {
  return !is_lossless(format) && format != Format::kW8A8 && !is_fp8(format);
}

HOST_DEVICE constexpr int tile_depth_of(Format format) {
  return is_lossless(format) ? kLineBytes / 2 : kLineBytes;
}

// For kCodes and kLowBits, this is an upper bound.
HOST_DEVICE constexpr int tile_bytes_of(Format format) {
  if (format == Format::kTwelveBits) return kTileWarps * sizeof(TwelveBitSlice);
  if (format == Format::kLowBits) return kTileWarps * LowBitLayout::kMaxSliceBytes;
  const int scale_words = format == Format::kCodes ? kLineBytes / kLeastSpan
                          : has_codes(format)      ? kCodeGroups
                          : is_fp8(format)         ? 1
                                                   : 0;
  const bool has_nibbles = format == Format::kInt4 || format == Format::kFloat4;
  return kTileCols * ((has_nibbles ? kLineBytes / 2 : kLineBytes) + 4 * scale_words);
}

HOST_DEVICE constexpr int tile_bytes_of(Format format, const CodeLayout& codes) {
  if (format == Format::kLowBits) return kTileWarps * codes.low_bits.slice_bytes();
  return format == Format::kCodes ? kTileWarps * kCodeGroups * codes.bytes : tile_bytes_of(format);
}

// A packed weight. A *strip* is all tiles with the same outputs, which follow one another.
struct TileView {
  const char* data;
  int depth_tiles;
  Precision precision;
  Format format;
  CodeLayout codes;

  HOST_DEVICE int tile_bytes() const { return tile_bytes_of(format, codes); }
  HOST_DEVICE const char* strip(int index) const {
    return data + std::int64_t{index} * depth_tiles * tile_bytes();
  }

  // Where a strip keeps an output's 16 bytes from `byte` on, with the 128-byte swizzle. A thread gets the
  // sums of lines i and i + 8 of every 16, so those hold neighbouring outputs.
  HOST_DEVICE int offset(int col, int byte) const {
    const int line = col / 16 * 16 + col % 2 * 8 + col % 16 / 2;
    return byte / kLineBytes * tile_bytes() + line * kLineBytes + (byte % kLineBytes / 16 ^ line % 8) * 16;
  }

  // The byte at which a strip keeps a group's codes for the warp that has `col`. grid_at() gives the same for
  // the group's step and low; it and code_bit() are only for kInt4 and kInt8.
  HOST_DEVICE int codes_at(int col, int group) const {
    return slice_at(col, group) + group % kCodeGroups * warp_code_bytes();
  }
  HOST_DEVICE int grid_at(int col, int group) const {
    return slice_at(col, group) + kCodeGroups * warp_code_bytes() + col % 16 / 2 * 16 +
           group % kCodeGroups * 8 + col % 2 * 4;
  }
  // A code's first bit, counted from codes_at(). A lane has 16 bytes of every 512. Shifting and masking one
  // of its words gives the pairs of codes that make up an operand's registers.
  HOST_DEVICE int code_bit(int col, int input) const {
    const int bits = bits_in(precision);
    const int lane = col % 16 / 2 * 4 + input % 8 / 2;
    const int pair = input / 8 * 2 + col % 2;
    const int word = pair * bits / 16;
    return word / 4 * 4096 + lane * 128 + word % 4 * 32 + input % 2 * 16 + pair * bits % 16;
  }

 private:
  HOST_DEVICE int warp_code_bytes() const {
    return precision == Precision::kCodes ? codes.bytes : 16 * kGroupInputs * bits_in(precision) / 8;
  }
  HOST_DEVICE int slice_at(int col, int group) const {
    return (group / kCodeGroups * kTileWarps + col / 16) * (tile_bytes() / kTileWarps);
  }
};

// A StackedLora on the GPU. The rank is 0 without one.
struct LoraView {
  int rank;
  int inputs;
  int cols;  // the weight's
  const Bf16* a;
  const Bf16* b;
  const float* gains;  // or null
};

class WeightTiles : public Weight {
 public:
  using Weight::Weight;

  TileView view() const {
    return {static_cast<const char*>(tiles_.get()), ceil_div(inputs, tile_depth_of(format_)), precision,
            format_, codes_};
  }
  int strips() const { return ceil_div(cols, gated ? kTileCols / 2 : kTileCols); }  // of a group
  // Both are in the strips' order, or null. W8A8 and FP8 have a scale for each output.
  const float* bias() const { return static_cast<const float*>(bias_.get()); }
  const float* scales() const { return static_cast<const float*>(scales_.get()); }
  const LoraView& lora() const { return lora_; }

  // The bytes of the weight in bf16, if a large batch should dequantise it ahead, and otherwise 0. That gains
  // nothing for the simpler formats, nor for experts and heads, which get few rows. For kLowBits, the
  // scratch would take the memory that the format saves.
  std::size_t bf16_scratch_bytes() const {
    constexpr int kMostCols = 1 << 15;  // of a layer; more are a vocabulary
    if (format_ != Format::kCodes || halves[0] || groups > 1 || cols > kMostCols) return 0;
    return std::size_t{1} * strips() * view().depth_tiles * kCodeGroups * kOperandBytes;
  }
  void* bf16_scratch = nullptr;  // shared with other weights

  // If one format for a gate and its up projection would widen a low-bit one, each is a weight of its own,
  // and this weight has no tiles.
  std::unique_ptr<WeightTiles> halves[2];

 private:
  friend class Packer;

  Format format_ = format_of(precision);
  CodeLayout codes_;
  Memory tiles_;
  Memory grid_;
  Memory bias_;
  Memory scales_;
  LoraView lora_{};
  Memory lora_a_;
  Memory lora_b_;
  Memory lora_gains_;
};

}  // namespace forerun::cuda
