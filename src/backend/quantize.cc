#include "backend/quantize.h"

#include <algorithm>
#include <cstring>

namespace forerun {
namespace {

// Billions of weights pass through here before the first token, and no compiler may vectorise a float sum by
// itself.
constexpr int kLanes = 4;
using Floats [[gnu::vector_size(16)]] = float;
using Values = std::array<Floats, kGroupInputs / kLanes>;

constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits

Floats least(Floats a, Floats b) { return a < b ? a : b; }
Floats most(Floats a, Floats b) { return a > b ? a : b; }
float sum_of(Floats x) { return x[0] + x[1] + x[2] + x[3]; }

struct Grid {
  float low;
  float step;
  float top;  // the largest code

  // Each code plus kRounder.
  Values nearest(const Values& values) const {
    const float inverse = step > 0 ? 1 / step : 0;
    Values codes;
    for (std::size_t i = 0; i < values.size(); ++i)
      codes[i] = least(most((values[i] - low) * inverse, Floats{}), Floats{} + top) + kRounder;
    return codes;
  }

  // Least squares, with each value kept at its nearest code.
  void fit(const Values& values) {
    const Values codes = nearest(values);
    Floats q{};
    Floats qq{};
    Floats x{};
    Floats qx{};
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Floats code = codes[i] - kRounder;
      q += code;
      qq += code * code;
      x += values[i];
      qx += code * values[i];
    }
    const float spread = kGroupInputs * sum_of(qq) - sum_of(q) * sum_of(q);
    if (spread <= 0) return;
    step = (kGroupInputs * sum_of(qx) - sum_of(q) * sum_of(x)) / spread;
    low = (sum_of(x) - step * sum_of(q)) / kGroupInputs;
  }
};

Grid spanning(const Values& values, float top) {
  Floats lows = values[0];
  Floats highs = values[0];
  for (const Floats& value : values) {
    lows = least(lows, value);
    highs = most(highs, value);
  }
  const float low = std::min({lows[0], lows[1], lows[2], lows[3]});
  return {low, (std::max({highs[0], highs[1], highs[2], highs[3]}) - low) / top, top};
}

}  // namespace

WeightGroup quantize(const Bf16* weights, int inputs, int index, Precision precision) {
  std::array<std::uint16_t, kGroupInputs> stored{};
  const int first = index * kGroupInputs;
  std::memcpy(stored.data(), weights + first, sizeof(Bf16) * std::min(kGroupInputs, inputs - first));
  std::array<std::uint32_t, kGroupInputs> words;
  for (int i = 0; i < kGroupInputs; ++i) words[i] = std::uint32_t{stored[i]} << 16;
  const auto values = __builtin_bit_cast(Values, words);

  Grid grid = spanning(values, static_cast<float>((1 << bits_in(precision)) - 1));
  // With 16 codes it pays to give up the extremes for a finer step.
  for (int pass = 0; pass < 2 && precision == Precision::kInt4; ++pass) grid.fit(values);
  WeightGroup group{.step = to_bf16(grid.step), .low = to_bf16(grid.low)};
  words = __builtin_bit_cast(decltype(words),
                             (Grid{to_float(group.low), to_float(group.step), grid.top}.nearest(values)));
  for (int i = 0; i < kGroupInputs; ++i) group.codes[i] = static_cast<std::uint8_t>(words[i]);
  return group;
}

}  // namespace forerun
