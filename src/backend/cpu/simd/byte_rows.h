#pragma once

#include <utility>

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
  static void round(const void* in, int groups, Precision precision, ByteGroup* out, int out_stride) {
    const bool as_one = precision == Precision::kW8A8;
    const float row_scale = as_one ? scale_of<false>(in, 0, groups * kGroupSize) : 0;
    float row_sum = 0;  // exact up to 132,000 inputs
    for (int first = 0; first < groups * kGroupSize; first += kGroupSize, out += out_stride) {
      if (precision == Precision::kCodes) {
        round_halves(in, first, *out);
        continue;
      }
      out->scale = as_one ? row_scale : scale_of<!S::kHasByteDot>(in, first, first + kGroupSize);
      const float sum = round_part<kGroupSize>(in, first, out->scale, out->values);
      out->sum = as_one ? row_sum += sum : sum * out->scale;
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
  static float round_part(const void* in, int first, float scale, std::int8_t* out) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
    const float inverse = scale > 1e-30F ? 1 / scale : 0;
    Floats values[Count / S::kLanes];
    Floats sums{};
    for (int i = 0; i < Count / S::kLanes; ++i) {
      values[i] = S::activations(in, first + i * S::kLanes) * inverse + kRounder;
      sums += values[i] - kRounder;
    }
    std::uint32_t words[Count];
    __builtin_memcpy(words, values, sizeof words);
    for (int i = 0; i < Count; ++i) out[i] = static_cast<std::int8_t>(words[i]);
    return S::sum_of(sums);
  }

  static void round_halves(const void* in, int first, ByteGroup& out) {
    for (int i = 0; i < kGroupSize; i += 16) {
      float& scale = out.half_scales[i / 32];
      if (i % 32 == 0) scale = scale_of<!S::kHasByteDot>(in, first + i, first + i + 32);
      out.quarter_sums[i / 16] = round_part<16>(in, first + i, scale, out.values + i) * scale;
    }
  }

  template <int... Lane>
  static Floats swap_neighbours(Floats values, std::integer_sequence<int, Lane...> /*lanes*/) {
    return __builtin_shufflevector(values, values, (Lane ^ 1)...);
  }

  // With `BoundsPairs`, no two quantised neighbours add up to more than 128, so their products with any codes
  // fit 16 bits.
  template <bool BoundsPairs>
  static float scale_of(const void* in, int begin, int end) {
    const auto size = [](Floats x) { return S::as_floats(__builtin_bit_cast(Words, x) & 0x7fffffffU); };
    Floats tops{};
    for (int i = begin; i < end; i += S::kLanes) {
      const Floats x = S::activations(in, i);
      tops = S::max(
          tops,
          BoundsPairs
              ? S::max(size(x), size(x + swap_neighbours(x, std::make_integer_sequence<int, S::kLanes>())))
              : size(x));
    }
    return S::max_of(tops) / 127;
  }
};

}  // namespace forerun::cpu
