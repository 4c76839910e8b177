#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Quantises rows of activations to int8, and scales their integer products with a panel back to floats.
template <class Isa>
class ByteRows : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using typename S::Words;
  using Ints = typename Isa::Ints;

 public:
  // The scales of all groups come first: a loop that did both steps would wait for each group's divisions.
  static void round(const void* in, int groups, Precision precision, const CodeWords& codes, ByteGroup* out,
                    int out_stride) {
    const auto for_each = [&](auto visit) {
      for (int group = 0; group < groups; ++group) visit(group * kGroupSize, out[group * out_stride]);
    };
    if (precision == Precision::kW8A8) {
      const float scale = scale_of<false>(in, 0, groups * kGroupSize);
      float sum = 0;  // exact up to 132,000 inputs
      for_each([&](int first, ByteGroup& group) {
        group.scale = scale;
        group.sum = sum += round_part<kGroupSize>(in, first, scale, group.values);
      });
    } else if (precision == Precision::kCodes) {
      for_each([&](int first, ByteGroup& group) {
        for (int i = 0; i < 2; ++i) group.half_scales[i] = scale_of(in, first + 32 * i, 32);
      });
      for_each([&](int first, ByteGroup& group) {
        codes.span == 16 ? round_spans<16>(in, first, codes.zero, group)
                         : round_spans<32>(in, first, codes.zero, group);
      });
    } else {
      for_each([&](int first, ByteGroup& group) { group.scale = scale_of(in, first, kGroupSize); });
      for_each([&](int first, ByteGroup& group) {
        group.sum = round_part<kGroupSize>(in, first, group.scale, group.values) * group.scale;
      });
    }
  }

  // Adds one group's scaled products to `sum`. `grid` has the steps and lows.
  [[gnu::always_inline]] static Floats add_group(Floats sum, Ints products, Words grid, const ByteGroup& in) {
    return Isa::fma(__builtin_convertvector(products, Floats), S::lower(grid) * in.scale,
                    Isa::fma(S::upper(grid), S::all(in.sum), sum));
  }

  // Scales W8A8's integer sums over whole rows. The codes are the weights plus 128, so a sum may have
  // overflowed; subtracting that offset's share wraps it back.
  static void scale_products(const MatmulTask& task, const Pair* panel, Floats (*sums)[Isa::kPanelVectors]) {
    const auto* in = static_cast<const ByteGroup*>(task.in);
    const int groups = task.pairs / (kGroupSize / 4);
    for (int row = 0; row < task.rows; ++row) {
      const auto excess =
          128 * static_cast<std::uint32_t>(static_cast<int>(in[(groups - 1) * task.rows + row].sum));
      for (int v = 0; v < Isa::kPanelVectors; ++v) {
        const auto total = __builtin_bit_cast(Ints, __builtin_bit_cast(Words, sums[row][v]) - excess);
        const Floats scales =
            S::as_floats(S::words(panel + v * task.plane_pairs + (task.pairs - 1) * S::kLanes));
        sums[row][v] = __builtin_convertvector(total, Floats) * in[row].scale * scales;
      }
    }
  }

 private:
  // Quantises Count activations, and returns the sum of the bytes.
  template <int Count>
  [[gnu::always_inline]] static float round_part(const void* in, int first, float scale, std::int8_t* out) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
    const float inverse = scale > 1e-30F ? 1 / scale : 0;
    Floats values[Count / S::kLanes];
    Floats sums{};
#pragma GCC unroll 4
    for (int i = 0; i < Count / S::kLanes; ++i) {
      values[i] = S::activations(in, first + i * S::kLanes) * inverse + kRounder;
      sums += values[i] - kRounder;
    }
    std::uint32_t words[Count];
    __builtin_memcpy(words, values, sizeof words);
    for (int i = 0; i < Count; ++i) out[i] = static_cast<std::int8_t>(words[i]);
    return S::sum_of(sums);
  }

  template <int Span>
  static void round_spans(const void* in, int first, int zero, ByteGroup& out) {
    for (int i = 0; i < kGroupSize; i += Span) {
      const float scale = out.half_scales[i / 32];
      const float sum = round_part<Span>(in, first + i, scale, out.values + i);
      if (zero < 0) {
        out.span_sums[i / Span] = sum * scale;
      } else {
        out.span_offsets[i / Span] = -zero * static_cast<int>(sum);
      }
    }
  }

  // With `BoundsPairs`, no two quantised neighbours add up to more than 128, so their products with any codes
  // fit 16 bits.
  template <bool BoundsPairs = !S::kHasByteDot>
  [[gnu::always_inline]] static float scale_of(const void* in, int first, int count) {
    const auto size = [](Floats x) { return S::as_floats(__builtin_bit_cast(Words, x) & 0x7fffffffU); };
    Floats tops{};
#pragma GCC unroll 4
    for (int i = first; i < first + count; i += S::kLanes) {
      const Floats x = S::activations(in, i);
      tops = S::max(tops, BoundsPairs ? S::max(size(x), size(x + S::template swap_lanes<1>(x))) : size(x));
    }
    return S::max_of(tops) / 127;
  }
};

}  // namespace forerun::cpu
