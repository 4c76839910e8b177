#include "schedule/calibration.h"

#include <algorithm>
#include <cmath>

namespace forerun {
namespace {

// Counted in hits: the weights of the prior that a drafter is calibrated, and how far back a bin remembers.
constexpr float kBinPrior = 1.5F;
constexpr float kRequestPrior = 1.5F;
constexpr float kBinMemory = 150;

// Decay in each round, so that a drafter that is switched off is eventually trusted again.
constexpr float kIdleDecay = 0.999F;
constexpr float kRequestDecay = 0.97F;  // decay in each round that drafts for the request
constexpr float kMostTrust = 2;

}  // namespace

// Only a deviation beyond sampling noise counts. Otherwise the rows would go to the requests that were lucky.
float Calibration::trust(int slot) const {
  const Record& request = requests_[slot];
  const float luck = 0.75F * std::sqrt(std::min(request.expected, request.hits + 1));
  const float excess = request.hits - request.expected;
  return std::min(1 + (excess - std::clamp(excess, -luck, luck)) / (request.expected + kRequestPrior),
                  kMostTrust);
}

void Calibration::age() {
  for (auto& row : bins_) {
    for (Record& bin : row) bin.decay(kIdleDecay);
  }
}

void Calibration::learn(int slot, const DraftTree& tree, const Outcome& outcome) {
  Record& request = requests_[slot];
  request.decay(tree.has_neural_drafts ? kRequestDecay : kIdleDecay);
  for (int step = 0; step < outcome.count; ++step) {
    for (int node = outcome.path[step] + 1; node < tree.size + tree.trimmed; ++node) {
      if (tree.parent[node] != outcome.path[step]) continue;
      const DraftConfidence confidence = tree.confidence[node];
      const bool hit = tree.token[node] == outcome.samples[step].token;
      if (confidence.lookup > 0) record(confidence.of_lookup(), hit);
      if (confidence.neural == 0) continue;
      request.expected += control_.chance(confidence.claimed(), confidence);
      request.hits += hit ? 1 : 0;
      record(confidence, hit);
    }
  }
}

void Calibration::record(DraftConfidence confidence, bool hit) {
  const float claimed = confidence.claimed();
  Record& bin = bins_[confidence.lookup_bin()][confidence.neural_bin()];
  bin.decay(1 - claimed / kBinMemory);
  bin.expected += claimed;
  bin.hits += hit ? 1 : 0;
  control_.bias[confidence.lookup_bin()][confidence.neural_bin()] =
      (bin.hits - bin.expected) / (bin.expected + kBinPrior);
}

}  // namespace forerun
