#pragma once

#include <array>
#include <vector>

#include "state/batch.h"

namespace forerun {

// Compares the chances that drafters claim with what the target picks. Its pick at a node settles every guess
// after that node, also those that got no row.
class Calibration {
 public:
  explicit Calibration(int slots) : requests_(slots) {}

  void admit(int slot) { requests_[slot] = {}; }
  void learn(int slot, const DraftTree& tree, const Outcome& outcome);
  void age();  // once in a round

  const DraftControl& control() const { return steering_; }
  // See SequencePlan::trust. It returns to 1 while a request is not drafted for.
  float trust(int slot) const;

 private:
  struct Record {
    float expected = 0;
    float hits = 0;

    void fade(float keep) {
      expected *= keep;
      hits *= keep;
    }
  };

  void record(DraftConfidence confidence, bool hit);

  DraftControl steering_{};
  std::array<std::array<Record, DraftConfidence::kNeuralBins>, DraftConfidence::kLookupBins> bins_;
  std::vector<Record> requests_;
};

}  // namespace forerun
