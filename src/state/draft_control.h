#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace forerun {

// The probability that each drafter gave a node, given its parent, in 255ths. 0 if it did not propose the
// node.
struct DraftConfidence {
  std::uint8_t lookup;
  std::uint8_t neural;

  HOST_DEVICE static std::uint8_t of(float chance) {
    return static_cast<std::uint8_t>(greater(chance * 255 + 0.5F, 1.0F));
  }

  HOST_DEVICE float claimed() const { return static_cast<float>(greater(lookup, neural)) / 255; }
  HOST_DEVICE DraftConfidence of_lookup() const { return {lookup, 0}; }

  // Calibration is per bin, within which drafters err alike. Bin 0 means that the drafter did not propose the
  // node.
  static constexpr int kLookupBins = 5;
  static constexpr int kNeuralBins = 9;
  HOST_DEVICE int lookup_bin() const { return (lookup + 63) / 64; }
  HOST_DEVICE int neural_bin() const { return (neural + 31) / 32; }
};

// The round's draft budget and calibration factors. Biases of 0 leave the drafters' probabilities unchanged.
struct DraftControl {
  int draft_rows;  // the row budget of all dynamic trees, without their roots
  // Drafts in a bin are accepted 1 + bias times as often as their drafters claim.
  float bias[DraftConfidence::kLookupBins][DraftConfidence::kNeuralBins];
  float least_score;  // a node with a lower score gets no row, even within the budget

  // The calibrated probability that a draft is accepted.
  HOST_DEVICE float chance(float claimed, DraftConfidence confidence, float trust = 1) const {
    return lesser(claimed * (1 + bias[confidence.lookup_bin()][confidence.neural_bin()]) * trust,
                  greater(claimed, 0.99F));
  }
};

}  // namespace forerun
