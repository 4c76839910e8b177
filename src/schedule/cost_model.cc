#include "schedule/cost_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/layer/moe.h"

namespace forerun {
namespace {

constexpr double kNoise = 0.06;       // relative noise of one measurement
constexpr double kSpeedDrift = 0.01;  // relative drift of the machine's speed between measurements
constexpr double kPriorSpeedStddev = 0.5;
constexpr double kForgetting = 0.002;
constexpr double kMaxInnovation = 2;  // in standard deviations; clips rounds that were interrupted

template <class Vector>
double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

CostModel::CostModel(const CostHints& hints, const DraftProfile& drafter)
    : tile_(hints.runs_ahead ? 1 : hints.cheap_rows) {
  const double row = 1.0 / hints.cheap_rows;  // an upper bound on the cost of one row's arithmetic
  Vector stddev{};
  for (int i = 0; i < kSlopes; ++i) {
    const bool cheap = kKnots[i] < hints.cheap_rows;
    prior_[i] = (cheap ? 0.2 : 0.6) * row;
    stddev[i] = (cheap ? 0.3 : 0.4) * row;
    const auto touched = [&](int rows) { return touched_experts(hints.experts, hints.top_k, rows); };
    const double reading =
        hints.expert * (touched(kKnots[i + 1]) - touched(kKnots[i])) / (kKnots[i + 1] - kKnots[i]);
    prior_[i] += 0.8 * reading;  // neighbouring tokens tend to share experts
    stddev[i] += 0.3 * reading;
  }
  prior_[kStep] = 1;
  stddev[kStep] = 0.05;
  prior_[kIdleRows] = 0.25 * row;
  prior_[kKeys] = hints.keys;
  prior_[kScores] = hints.scores * row;
  prior_[kPass] = drafter.pass + 0.005;
  prior_[kDraftSeqs] = drafter.pass * drafter.pass_rows * row / 3;
  prior_[kLevels] = drafter.level + 0.005;
  prior_[kDraftRows] = drafter.level * row / 3;
  prior_[kDraftKeys] = drafter.keys;
  for (int i = kIdleRows; i < kFeatures; ++i) stddev[i] = prior_[i] + (i == kPass || i == kLevels ? 0.02 : 0);
  mean_ = prior_;
  for (int i = 0; i < kFeatures; ++i) {
    for (int j = 0; j < kFeatures; ++j) {
      // Neighbouring slopes are correlated, so row counts that never ran learn from those that did.
      const double correlation = i == j ? 1 : std::max(i, j) < kSlopes ? std::exp(-std::abs(i - j) / 4.0) : 0;
      prior_covariance_[i][j] = correlation * stddev[i] * stddev[j];
      covariance_[i][j] =
          prior_covariance_[i][j] + kPriorSpeedStddev * kPriorSpeedStddev * prior_[i] * prior_[j];
    }
  }
}

CostModel::Vector CostModel::features_of(const RoundWork& work) const {
  Vector x{};
  for (int i = 0; i < kSlopes; ++i)
    x[i] = std::clamp<double>(work.rows, kKnots[i], kKnots[i + 1]) - kKnots[i];
  if (work.rows > 0) {
    x[kStep] = 1;
    if (work.rows > tile_) x[kIdleRows] = std::ceil(work.rows / tile_) * tile_ - work.rows;
    x[kKeys] = work.seqs * work.context;
    x[kScores] = work.rows * work.context;
  }
  x[kPass] = std::min(work.draft.seqs, 1.0);
  x[kDraftSeqs] = work.draft.seqs;
  x[kLevels] = work.draft.levels;
  x[kDraftRows] = work.draft.rows;
  x[kDraftKeys] = work.draft.rows * work.context;
  return x;
}

double CostModel::predict(const RoundWork& work) const {
  return dot(features_of(work), mean_) * (unit_ > 0 ? unit_ : 1);
}

void CostModel::learn(const RoundWork& work, double seconds) {
  const Vector x = features_of(work);
  const double expected = dot(x, mean_);
  if (unit_ <= 0) unit_ = seconds / expected;
  if (unit_ <= 0) return;
  drift();
  Vector cross;
  for (int i = 0; i < kFeatures; ++i) cross[i] = dot(covariance_[i], x);
  const double variance = dot(cross, x) + std::pow(kNoise * expected, 2);
  const double limit = kMaxInnovation * std::sqrt(variance);
  const double innovation = std::clamp(seconds / unit_ - expected, -limit, limit);
  for (int i = 0; i < kFeatures; ++i) {
    mean_[i] = std::max(mean_[i] + cross[i] * innovation / variance, prior_[i] / 100);  // nothing is free
    for (int j = 0; j < kFeatures; ++j) covariance_[i][j] -= cross[i] * cross[j] / variance;
  }
}

void CostModel::drift() {
  for (int i = 0; i < kFeatures; ++i) {
    for (int j = 0; j < kFeatures; ++j)
      covariance_[i][j] += kForgetting * (prior_covariance_[i][j] - covariance_[i][j]) +
                           kSpeedDrift * kSpeedDrift * mean_[i] * mean_[j];
  }
}

}  // namespace forerun
