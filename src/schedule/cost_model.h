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
// the weights' sizes. Predictions are in plain decode steps until the first measurement, then in seconds.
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
    kStep = kSlopes,  // a forward pass of one row; the features before it are the slopes between the knots
    kIdleRows,        // the unused rows of the last tile
    kKeys,            // reading the KV cache
    kScores,          // attention's arithmetic
    kPass,            // the neural drafter's fixed cost; the features after it are the drafter's too
    kDraftSeqs,
    kLevels,
    kDraftRows,
    kDraftKeys,
    kFeatures
  };
  using Vector = std::array<double, kFeatures>;

  Vector features_of(const RoundWork& work) const;
  void drift();  // the Kalman filter's process noise

  int tile_;  // a CPU computes rows in tiles, and a partial tile costs nearly as much
  Vector prior_{};
  Vector mean_{};
  std::array<Vector, kFeatures> prior_covariance_{};
  std::array<Vector, kFeatures> covariance_{};
  double unit_ = 0;  // the seconds in a plain decode step; 0 until the first measurement
};

}  // namespace forerun
