#pragma once

#include <array>

#include "schedule/plan.h"

namespace forerun {

// The sizes that determine the time of drafting, of verification, or of both.
struct RoundWork {
  double context = 0;  // the mean length of the sequences
  double seqs = 0;
  double rows = 0;  // rows that the target verifies; 0 for drafting alone
  DraftWork draft;
};

// Predicts a round's time, and learns online from ordinary rounds. Time is linear in a few features, and
// piecewise linear in the rows. A Kalman filter tracks the coefficients, starting from an estimate based on
// the weights' sizes. The unit is about one plain decode step until the first measurement, and then a second.
class CostModel {
 public:
  CostModel(const CostHints& hints, const DraftProfile& drafter);

  bool is_measured() const { return unit_ > 0; }
  double predict(const RoundWork& work) const;
  void learn(const RoundWork& work, double seconds);

 private:
  static constexpr std::array kKnots{1,  2,  3,  4,   5,   6,   8,   12,  16,   24,     32,
                                     48, 64, 96, 128, 192, 256, 384, 512, 1024, 1 << 30};
  static constexpr int kSlopes = kKnots.size() - 1;
  enum Feature {
    kStep = kSlopes,
    kIdleRows,
    kKeys,
    kScores,
    kPass,
    kDraftSeqs,
    kLevels,
    kDraftRows,
    kDraftKeys,
    kFeatures
  };
  using Vector = std::array<double, kFeatures>;

  Vector features_of(const RoundWork& work) const;
  void drift();

  int tile_;  // a CPU computes rows in tiles, and a partial tile costs nearly as much
  Vector prior_{};
  Vector mean_{};
  std::array<Vector, kFeatures> prior_covariance_{};
  std::array<Vector, kFeatures> covariance_{};
  double unit_ = 0;  // seconds, once there is a measurement
};

}  // namespace forerun
