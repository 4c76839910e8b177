// Each struct has the layout of one of ggml's blocks. decode() unpacks its codes, and scale(i) returns the
// scale and minimum of its group i.
#include "checkpoint/gguf_blocks.h"

#include <array>
#include <cstring>
#include <vector>

#include "checkpoint/iq_blocks.h"
#include "checkpoint/mxfp4.h"

namespace forerun {
namespace blocks {
namespace {

using Byte = std::uint8_t;

struct Half {
  Byte low, high;

  std::uint32_t bits() const { return low | high << 8; }
  float value() const { return half_to_float(bits()); }
};

struct Scale {
  float step;
  float low = 0;  // unused if the format has a fixed zero point
};

// Unpacks fields of kWidth bits. In each run of kRun bytes, the lowest fields hold the first kRun values, the
// fields above them the next kRun, and so on. With kShift > 0, the fields are ORed into `values` at that bit.
template <int kWidth, int kRun, int kShift = 0, std::size_t kBytes>
void unpack(const Byte (&bytes)[kBytes], Byte* __restrict values) {
  for (std::size_t run = 0; run < kBytes; run += kRun) {
    for (int bit = 0; bit < 8; bit += kWidth, values += kRun) {
      for (int i = 0; i < kRun; ++i)
        values[i] = (kShift > 0 ? values[i] : 0) | (bytes[run + i] >> bit & ((1 << kWidth) - 1)) << kShift;
    }
  }
}

// Bit i of `bits` becomes the fifth bit of code i.
void add_fifth_bits(const Byte (&bits)[4], Byte* codes) {
  for (int i = 0; i < 4; ++i, codes += 8) {
    // Byte j of `own` keeps only bit j. Adding 0x7f then carries that bit to the top of the byte.
    const std::uint64_t own = bits[i] * 0x0101010101010101ULL & 0x8040201008040201ULL;
    std::uint64_t word;
    std::memcpy(&word, codes, sizeof word);
    word |= ((own + 0x7f7f7f7f7f7f7f7fULL) & 0x8080808080808080ULL) >> 3;
    std::memcpy(codes, &word, sizeof word);
  }
}

constexpr CodeTable kIq4 =
    around_128({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});

struct Q40 {
  Half step;
  Byte nibbles[16];

  void decode(Byte* codes) const { unpack<4, 16>(nibbles, codes); }
  Scale scale(int) const { return {step.value()}; }
};

struct Q41 {
  Half step, low;
  Byte nibbles[16];

  void decode(Byte* codes) const { unpack<4, 16>(nibbles, codes); }
  Scale scale(int) const { return {step.value(), low.value()}; }
};

struct Q50 {
  Half step;
  Byte fifths[4], nibbles[16];

  void decode(Byte* codes) const {
    unpack<4, 16>(nibbles, codes);
    add_fifth_bits(fifths, codes);
  }
  Scale scale(int) const { return {step.value()}; }
};

struct Q51 {
  Half step, low;
  Byte fifths[4], nibbles[16];

  void decode(Byte* codes) const {
    unpack<4, 16>(nibbles, codes);
    add_fifth_bits(fifths, codes);
  }
  Scale scale(int) const { return {step.value(), low.value()}; }
};

struct Q80 {
  Half step;
  Byte values[32];  // signed

  void decode(Byte* __restrict codes) const {
    for (int i = 0; i < 32; ++i) codes[i] = values[i] ^ 128;
  }
  Scale scale(int) const { return {step.value()}; }
};

struct Mxfp4 {
  Byte exponent, nibbles[16];

  void decode(Byte* codes) const { unpack<4, 16>(nibbles, codes); }
  Scale scale(int) const { return {mxfp4_step(exponent)}; }
};

struct Q2K {
  Byte factors[16], pairs[64];
  Half step, min;

  void decode(Byte* codes) const { unpack<2, 32>(pairs, codes); }
  Scale scale(int i) const { return {step.value() * (factors[i] & 15), -min.value() * (factors[i] >> 4)}; }
};

struct Q3K {
  Byte thirds[32], pairs[64], factor_nibbles[8], factor_pairs[4];
  Half step;

  void decode(Byte* codes) const {
    unpack<2, 32>(pairs, codes);
    unpack<1, 32, 2>(thirds, codes);
  }
  Scale scale(int i) const {
    const int high = factor_pairs[i % 4] >> i / 4 * 2 & 3;
    const int factor = (factor_nibbles[i % 8] >> i / 8 * 4 & 15) | high << 4;
    return {step.value() * (factor - 32)};
  }
};

// The 6-bit scales and minimums of the eight groups of Q4_K and Q5_K. Groups 4 to 7 have
// their low bits in `low_bits`, and their high bits at the top of the bytes of groups 0 to 3.
struct SixBitScales {
  Half step, min;
  Byte steps[4], mins[4], low_bits[4];

  Scale scale(int i) const {
    const auto factor = [&](const Byte* own, int shift) {
      return i < 4 ? own[i] & 63 : (low_bits[i - 4] >> shift & 15) | own[i - 4] >> 6 << 4;
    };
    return {step.value() * factor(steps, 0), -min.value() * factor(mins, 4)};
  }
};

struct Q4K : SixBitScales {
  Byte nibbles[128];

  void decode(Byte* codes) const { unpack<4, 32>(nibbles, codes); }
};

struct Q5K : SixBitScales {
  Byte fifths[32], nibbles[128];

  void decode(Byte* codes) const {
    unpack<4, 32>(nibbles, codes);
    unpack<1, 32, 4>(fifths, codes);
  }
};

struct Q6K {
  Byte nibbles[128], pairs[64];
  std::int8_t factors[16];
  Half step;

  void decode(Byte* codes) const {
    unpack<4, 64>(nibbles, codes);
    unpack<2, 32, 4>(pairs, codes);
  }
  Scale scale(int i) const { return {step.value() * factors[i]}; }
};

struct Iq4Xs {
  Half step;
  Byte factor_pairs[2], factor_nibbles[4], nibbles[128];

  void decode(Byte* codes) const { unpack<4, 16>(nibbles, codes); }
  Scale scale(int i) const {
    const int high = factor_pairs[i / 4] >> i % 4 * 2 & 3;
    const int factor = (factor_nibbles[i / 2] >> i % 2 * 4 & 15) | high << 4;
    return {step.value() * (factor - 32)};
  }
};

std::uint32_t units_of(const auto& block) {
  if constexpr (requires { block.min; }) {
    return block.step.bits() | block.min.bits() << 16;
  } else {
    return block.step.bits();
  }
}

template <class Block, int kValues, int kSpan, int kZero, const CodeTable* kTable>
void decode_all(std::span<const Byte> bytes, CodeRows out) {
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Block), out = out.from(kValues)) {
    Block block;
    std::memcpy(&block, &bytes[at], sizeof block);
    block.decode(out.codes);
    if (const CodeTable* table = kTable) {
      for (int i = 0; i < kValues; ++i) out.codes[i] = (*table)[out.codes[i]];
    }
    for (int span = 0; span < kValues / kSpan; ++span) {
      const Scale scale = block.scale(span);
      for (int i = span * kSpan / kLeastSpan; i < (span + 1) * kSpan / kLeastSpan; ++i) {
        out.steps[i] = scale.step;
        out.lows[i] = kZero >= 0 ? -kZero * scale.step : scale.low;
        if constexpr (kValues == kSuperBlock) out.units[i] = units_of(block);
      }
    }
  }
}

template <class Block, int kValues, int kSpan, int kZero = -1, const CodeTable* kTable = nullptr>
constexpr BlockCoding coding(std::string_view type, int bits, int factor_bits = 0) {
  return {type, {bits, kSpan, kZero, kTable, factor_bits}, decode_all<Block, kValues, kSpan, kZero, kTable>};
}

constexpr std::array kCodings{
    coding<Q40, 32, 32, 8>("Q4_0", 4),
    coding<Q41, 32, 32>("Q4_1", 4),
    coding<Q50, 32, 32, 16>("Q5_0", 5),
    coding<Q51, 32, 32>("Q5_1", 5),
    coding<Q80, 32, 32, 128>("Q8_0", 8),
    coding<Q2K, 256, 16>("Q2_K", 2, 4),
    coding<Q3K, 256, 16, 4>("Q3_K", 3, 6),
    coding<Q4K, 256, 32>("Q4_K", 4, 6),
    coding<Q5K, 256, 32>("Q5_K", 5, 6),
    coding<Q6K, 256, 16, 32>("Q6_K", 6, 8),
    coding<Q40, 32, 32, 128, &kIq4>("IQ4_NL", 4),
    coding<Iq4Xs, 256, 32, 128, &kIq4>("IQ4_XS", 4, 6),
    coding<Mxfp4, 32, 32, 128, &kTwiceE2M1>("MXFP4", 4),
};

}  // namespace
}  // namespace blocks

std::span<const BlockCoding> block_codings() {
  static const std::vector<BlockCoding> all = [] {
    std::vector<BlockCoding> codings(blocks::kCodings.begin(), blocks::kCodings.end());
    codings.insert(codings.end(), iq_codings().begin(), iq_codings().end());
    return codings;
  }();
  return all;
}

}  // namespace forerun
