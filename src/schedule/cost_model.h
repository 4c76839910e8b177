#pragma once

#include <array>

#include "schedule/plan.h"

namespace forerun {

// One part of a round or both, as far as time depends on it.
struct RoundWork {
  double context = 0;  // the mean over its turns
  double seqs = 0;
  double rows = 0;  // that the target verifies; 0 to leave that part out
  DraftWork draft;
};

// Learns what rounds cost from those that are run anyway. Time is linear in a few features, with a slope for
// each span of row counts. A Kalman filter tracks the coefficients, from a guess that the sizes of the
// weights give. Until the first measurement, the unit is about one plain step; from then on it is a second.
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
    kDraftTurns,
    kLevels,
    kDraftRows,
    kDraftKeys,
    kFeatures
  };
  using Vector = std::array<double, kFeatures>;

  Vector features_of(const RoundWork& work) const;
  void drift();

  int tile_;  // a CPU takes rows in tiles, and pays for much of a tile that is not full
  Vector guess_{};
  Vector mean_{};
  std::array<Vector, kFeatures> first_covariance_{};
  std::array<Vector, kFeatures> covariance_{};
  double unit_ = 0;  // seconds, once there is a measurement
};

}  // namespace forerun
