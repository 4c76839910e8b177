#pragma once

#include "ops/operands.h"

namespace forerun {

// Fits the step and low of one quantisation group. `Lanes` supplies Four, a vector of four floats, with
// least() and most(), so that a CPU uses SIMD and a GPU gets the same bits.
template <class Lanes>
class CodeGrid {
 public:
  using Four = typename Lanes::Four;
  static constexpr int kFours = kGroupInputs / 4;
  using Values = Four[kFours];

  struct Equal {};

  // `importance` is Values that weigh each value's squared error, or Equal.
  template <class Importance = Equal>
  HOST_DEVICE CodeGrid(const Values& values, int bits, const Importance& importance = {})
      : top_(static_cast<float>((1 << bits) - 1)) {
    span(values);
    // With only 16 codes, clipping the extremes for a finer step lowers the error.
    for (int pass = 0; pass < 2 && bits == 4; ++pass) fit(values, importance);
    set(to_float(low()), to_float(step()));
  }

  HOST_DEVICE Bf16 low() const { return to_bf16(low_); }
  HOST_DEVICE Bf16 step() const { return to_bf16(step_); }

  // Each returned float has the nearest code in its low byte.
  HOST_DEVICE Four codes_of(Four values) const {
    return Lanes::least(Lanes::most((values - low_) * inverse_, Four{}), Four{} + top_) + kRounder;
  }

 private:
  static constexpr float kRounder = 0x1.8p23F;

  HOST_DEVICE static float sum_of(Four x) { return x[0] + x[1] + x[2] + x[3]; }

  HOST_DEVICE void set(float low, float step) {
    low_ = low;
    step_ = step;
    inverse_ = step > 0 ? 1 / step : 0;
  }

  HOST_DEVICE void span(const Values& values) {
    Four lows = values[0];
    Four highs = values[0];
    for (int i = 1; i < kFours; ++i) {
      lows = Lanes::least(lows, values[i]);
      highs = Lanes::most(highs, values[i]);
    }
    const float low = lesser(lesser(lows[0], lows[1]), lesser(lows[2], lows[3]));
    set(low, (greater(greater(highs[0], highs[1]), greater(highs[2], highs[3])) - low) / top_);
  }

  // Least squares, with each value kept at its nearest code.
  HOST_DEVICE void fit(const Values& values, Equal /*importance*/) {
    Four q{};
    Four qq{};
    Four x{};
    Four qx{};
    for (const Four& value : values) {
      const Four code = codes_of(value) - kRounder;
      q = q + code;
      qq = qq + code * code;
      x = x + value;
      qx = qx + code * value;
    }
    const float spread = kGroupInputs * sum_of(qq) - sum_of(q) * sum_of(q);
    if (spread <= 0) return;
    const float step = (kGroupInputs * sum_of(qx) - sum_of(q) * sum_of(x)) / spread;
    set((sum_of(x) - step * sum_of(q)) / kGroupInputs, step);
  }

  // Weighted least squares. One input may outweigh all others, so the sums are taken around the means.
  void fit(const Values& values, const Values& importance) {
    Values codes;
    Four n{};
    Four q{};
    Four x{};
    for (int i = 0; i < kFours; ++i) {
      codes[i] = codes_of(values[i]) - kRounder;
      n = n + importance[i];
      q = q + importance[i] * codes[i];
      x = x + importance[i] * values[i];
    }
    const float mean_code = sum_of(q) / sum_of(n);
    const float mean = sum_of(x) / sum_of(n);
    Four qq{};
    Four qx{};
    for (int i = 0; i < kFours; ++i) {
      const Four code = codes[i] - mean_code;
      qq = qq + importance[i] * code * code;
      qx = qx + importance[i] * code * (values[i] - mean);
    }
    if (sum_of(qq) <= 0 || sum_of(qx) <= 0) return;
    const float step = sum_of(qx) / sum_of(qq);
    set(mean - step * mean_code, step);
  }

  float top_;  // the largest code
  float low_ = 0;
  float step_ = 0;
  float inverse_ = 0;
};

}  // namespace forerun
