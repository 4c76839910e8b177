#pragma once

#include <array>
#include <vector>

#include "state/batch.h"

namespace forerun {

// Calibrates the drafters' probabilities against the tokens that the target samples. The token sampled at a
// node shows which of its children were right, including children that were trimmed before verification.
class Calibration {
 public:
  explicit Calibration(int slots) : requests_(slots) {}

  void admit(int slot) { requests_[slot] = {}; }
  void learn(int slot, const DraftTree& tree, const Outcome& outcome);
  void age();  // call it once in each round

  const DraftControl& control() const { return control_; }
  // The request's accepted neural drafts over the expected ones. It decays to 1 while the request gets none.
  float trust(int slot) const;

 private:
  struct Record {
    float expected = 0;
    float hits = 0;

    void decay(float keep) {
      expected *= keep;
      hits *= keep;
    }
  };

  void record(DraftConfidence confidence, bool hit);

  DraftControl control_{};
  std::array<std::array<Record, DraftConfidence::kNeuralBins>, DraftConfidence::kLookupBins> bins_;
  std::vector<Record> requests_;
};

}  // namespace forerun
