#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace forerun {

// What each drafter said of a node's chance after its parent, in 255ths. 0 if it did not guess the node.
struct DraftConfidence {
  std::uint8_t lookup;
  std::uint8_t neural;

  HOST_DEVICE static std::uint8_t of(float chance) {
    return static_cast<std::uint8_t>(greater(chance * 255 + 0.5F, 1.0F));
  }

  // The larger of the two.
  HOST_DEVICE float claimed() const { return static_cast<float>(greater(lookup, neural)) / 255; }
  HOST_DEVICE DraftConfidence of_lookup() const { return {lookup, 0}; }

  // Drafters err alike within a bin. Bin 0 is for no guess.
  static constexpr int kLookupBins = 5;
  static constexpr int kNeuralBins = 9;
  HOST_DEVICE int lookup_bin() const { return (lookup + 63) / 64; }
  HOST_DEVICE int neural_bin() const { return (neural + 31) / 32; }
};

// The controller's word on a round. All zeros leave the drafters' chances as they are.
struct DraftControl {
  int draft_rows;  // for all dynamic trees, without their roots
  float bias[DraftConfidence::kLookupBins]
            [DraftConfidence::kNeuralBins];  // guesses come true 1 + bias times as often as claimed

  HOST_DEVICE float chance(float claimed, DraftConfidence confidence, float trust = 1) const {
    return lesser(claimed * (1 + bias[confidence.lookup_bin()][confidence.neural_bin()]) * trust,
                  greater(claimed, 0.99F));
  }
};

}  // namespace forerun
