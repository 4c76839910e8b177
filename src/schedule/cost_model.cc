#include "schedule/cost_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/layer/moe.h"

namespace forerun {
namespace {

constexpr double kNoise = 0.06;      // relative noise of one measurement
constexpr double kPaceDrift = 0.01;  // relative drift of the machine's speed between measurements
constexpr double kFirstPaceDoubt = 0.5;
constexpr double kForgetting = 0.002;
constexpr double kMaxSurprise = 2;  // in standard deviations; clips rounds that were interrupted

template <class Vector>
double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

CostModel::CostModel(const CostHints& hints, const DraftProfile& drafter)
    : tile_(hints.runs_ahead ? 1 : hints.cheap_rows) {
  const double row = 1.0 / hints.cheap_rows;  // a row's arithmetic, at most
  Vector doubt{};
  for (int i = 0; i < kSlopes; ++i) {
    const bool cheap = kKnots[i] < hints.cheap_rows;
    guess_[i] = (cheap ? 0.2 : 0.6) * row;
    doubt[i] = (cheap ? 0.3 : 0.4) * row;
    const auto touched = [&](int rows) { return touched_experts(hints.experts, hints.top_k, rows); };
    const double reading =
        hints.expert * (touched(kKnots[i + 1]) - touched(kKnots[i])) / (kKnots[i + 1] - kKnots[i]);
    guess_[i] += 0.8 * reading;  // neighbouring tokens tend to share experts
    doubt[i] += 0.3 * reading;
  }
  guess_[kStep] = 1;
  doubt[kStep] = 0.05;
  guess_[kIdleRows] = 0.25 * row;
  guess_[kKeys] = hints.keys;
  guess_[kScores] = hints.scores * row;
  guess_[kPass] = drafter.pass + 0.005;
  guess_[kDraftSeqs] = drafter.pass * drafter.pass_rows * row / 3;
  guess_[kLevels] = drafter.level + 0.005;
  guess_[kDraftRows] = drafter.level * row / 3;
  guess_[kDraftKeys] = drafter.keys;
  for (int i = kIdleRows; i < kFeatures; ++i) doubt[i] = guess_[i] + (i == kPass || i == kLevels ? 0.02 : 0);
  mean_ = guess_;
  for (int i = 0; i < kFeatures; ++i) {
    for (int j = 0; j < kFeatures; ++j) {
      // Neighbouring slopes are correlated, so row counts that never ran learn from those that did.
      const double likeness = i < kSlopes && j < kSlopes ? std::exp(-std::abs(i - j) / 4.0) : i == j ? 1 : 0;
      first_covariance_[i][j] = likeness * doubt[i] * doubt[j];
      covariance_[i][j] = first_covariance_[i][j] + kFirstPaceDoubt * kFirstPaceDoubt * guess_[i] * guess_[j];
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
  Vector link;
  for (int i = 0; i < kFeatures; ++i) link[i] = dot(covariance_[i], x);
  const double variance = dot(link, x) + std::pow(kNoise * expected, 2);
  const double limit = kMaxSurprise * std::sqrt(variance);
  const double surprise = std::clamp(seconds / unit_ - expected, -limit, limit);
  for (int i = 0; i < kFeatures; ++i) {
    mean_[i] = std::max(mean_[i] + link[i] * surprise / variance, guess_[i] / 100);  // nothing is free
    for (int j = 0; j < kFeatures; ++j) covariance_[i][j] -= link[i] * link[j] / variance;
  }
}

void CostModel::drift() {
  for (int i = 0; i < kFeatures; ++i) {
    for (int j = 0; j < kFeatures; ++j)
      covariance_[i][j] += kForgetting * (first_covariance_[i][j] - covariance_[i][j]) +
                           kPaceDrift * kPaceDrift * mean_[i] * mean_[j];
  }
}

}  // namespace forerun
