#include "backend/quantize.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backend/code_grid.h"
#include "base/fp8.h"

namespace forerun {
namespace {

// Explicit SIMD: billions of weights pass through here before the first token, and no compiler may vectorise
// a float sum by itself.
struct Vectors {
  using Four [[gnu::vector_size(16)]] = float;

  static Four least(Four a, Four b) { return a < b ? a : b; }
  static Four most(Four a, Four b) { return a > b ? a : b; }
};

using Grid = CodeGrid<Vectors>;

WeightGroup quantize_group(const Bf16* weights, int count, int bits, const auto& importance) {
  std::array<std::uint16_t, kGroupInputs> stored{};
  std::memcpy(stored.data(), weights, sizeof(Bf16) * count);
  std::array<std::uint32_t, kGroupInputs> words;
  for (int i = 0; i < kGroupInputs; ++i) words[i] = std::uint32_t{stored[i]} << 16;
  Grid::Values values;
  std::memcpy(values, words.data(), sizeof values);

  const Grid grid(values, bits, importance);
  for (Vectors::Four& four : values) four = grid.codes_of(four);
  std::memcpy(words.data(), values, sizeof values);
  WeightGroup group{.step = grid.step(), .low = grid.low()};
  for (int i = 0; i < kGroupInputs; ++i) group.codes[i] = static_cast<std::uint8_t>(words[i]);
  return group;
}

// The E4M3 code of a magnitude up to kLargestFp8. Ties go to even.
std::uint32_t fp8_code(float size) {
  constexpr float kSubnormalRounder = 0x1p14F;  // its last place is FP8's least step
  const std::uint32_t bits = bits_of(size);
  const std::uint32_t normal = ((bits + 0x7ffffU + (bits >> 20 & 1U)) >> 20) - (120U << 3);
  return size < 0x1p-6F ? bits_of(size + kSubnormalRounder) & 15U : normal;
}

float round_to_fp8(const Bf16* weights, int count, std::uint8_t* bytes) {
  std::uint16_t top = 0;
  for (int i = 0; i < count; ++i) top = std::max<std::uint16_t>(top, weights[i].bits & 0x7fffU);
  const float scale = to_float({top}) / kLargestFp8;
  const float inverse = scale > 1e-30F ? 1 / scale : 0;
  for (int i = 0; i < count; ++i)
    bytes[i] = (weights[i].bits >> 8 & 0x80U) | fp8_code(std::abs(to_float(weights[i])) * inverse);
  return scale;
}

CodeReader codes_of_bytes(ByteReader read, int inputs) {
  return [read = std::move(read), inputs](int first, int count, CodeRows rows) {
    std::vector<float> scales(count);
    read(first, count, rows.codes, scales.data());
    for (int i = 0; i < count * inputs; ++i) rows.codes[i] ^= 128;
    for (int span = 0; span < count * inputs / kLeastSpan; ++span) {
      rows.steps[span] = scales[span * kLeastSpan / inputs];
      rows.lows[span] = -128 * rows.steps[span];
    }
  };
}

CodeReader quantized_codes(RowReader read, int inputs, Precision precision) {
  return [read = std::move(read), inputs, precision](int first, int count, CodeRows rows) {
    std::vector<Bf16> weights(std::size_t{1} * count * inputs);
    read(first, count, weights.data());
    for (int row = 0; row < count; ++row) {
      for (int start = 0; start < inputs; start += kGroupInputs) {
        const WeightGroup group = quantize(&weights[row * inputs], inputs, start / kGroupInputs, precision);
        const CodeRows own = rows.from(row * inputs + start);
        const int size = std::min(inputs - start, kGroupInputs);
        std::copy_n(group.codes.begin(), size, own.codes);
        std::fill_n(own.steps, size / kLeastSpan, to_float(group.step));
        std::fill_n(own.lows, size / kLeastSpan, to_float(group.low));
      }
    }
  };
}

}  // namespace

WeightSource as_codes(WeightSource source) {
  const int inputs = source.inputs;
  const Precision precision = source.precision;
  if (precision == Precision::kBf16 || precision == Precision::kFp8 || inputs % kLeastSpan != 0)
    return source;
  source.precision = Precision::kCodes;
  if (source.codes.read) {
    source.codes.format.span = std::min(source.codes.format.span, 32);
  } else if (precision == Precision::kW8A8) {
    source.codes = {{8, 32, 128}, codes_of_bytes(source.read_bytes, inputs)};
  } else {
    source.codes = {{bits_in(precision), 32}, quantized_codes(source.read, inputs, precision)};
  }
  return source;
}

ByteReader as_fp8(RowReader read, int inputs) {
  return [read = std::move(read), inputs](int first, int count, std::uint8_t* bytes, float* scales) {
    std::vector<Bf16> stored(std::size_t{1} * count * inputs);
    read(first, count, stored.data());
    for (std::size_t row = 0; row < stored.size(); row += inputs) {
      for (int col = 0; col < inputs; col += kFp8Inputs)
        *scales++ = round_to_fp8(&stored[row + col], std::min(kFp8Inputs, inputs - col), bytes + row + col);
    }
  };
}

WeightGroup group_of(CodeRows row, int index) {
  const auto [step, low] = row.grid_at(index * kGroupInputs);
  WeightGroup group{.step = step, .low = low};
  std::memcpy(group.codes.data(), row.codes + index * kGroupInputs, kGroupInputs);
  return group;
}

WeightGroup quantize(const Bf16* weights, int inputs, int index, Precision precision) {
  const int first = index * kGroupInputs;
  return quantize_group(weights + first, std::min(kGroupInputs, inputs - first), bits_in(precision),
                        Grid::Equal{});
}

CodedMatrix fitted_int4(const WeightSource& source, std::vector<float> importance) {
  auto read = [read = source.read, outputs = source.outputs, inputs = source.inputs,
               importance = std::move(importance)](int first, int count, CodeRows out) {
    std::vector<Bf16> stored(std::size_t{1} * count * inputs);
    read(first, count, stored.data());
    const Bf16* weights = stored.data();
    for (int output = first; output < first + count; ++output) {
      const float* own = &importance[std::size_t{1} * (output / outputs) * inputs];
      for (int col = 0; col < inputs;
           col += kGroupInputs, weights += kGroupInputs, out = out.from(kGroupInputs)) {
        Grid::Values counts;
        std::memcpy(counts, own + col, sizeof counts);
        const WeightGroup group = quantize_group(weights, kGroupInputs, 4, counts);
        std::ranges::copy(group.codes, out.codes);
        std::fill_n(out.steps, kGroupInputs / kLeastSpan, to_float(group.step));
        std::fill_n(out.lows, kGroupInputs / kLeastSpan, to_float(group.low));
      }
    }
  };
  return {{.bits = 4, .span = kGroupInputs}, std::move(read)};
}

}  // namespace forerun
