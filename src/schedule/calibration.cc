#include "schedule/calibration.h"

#include <algorithm>
#include <cmath>

namespace forerun {
namespace {

// All in hits: how many speak for a drafter's claims before any is seen, and how many a bin remembers.
constexpr float kBinPrior = 1.5F;
constexpr float kRequestPrior = 1.5F;
constexpr float kBinMemory = 150;

constexpr float kAgeing =
    0.999F;  // in each round, so that a drafter which is off gets the benefit of the doubt again
constexpr float kRequestFading = 0.97F;  // in each round that drafts for it
constexpr float kMostTrust = 2;

}  // namespace

// Only what luck does not explain counts. Else the rows would go to the requests that were lucky.
float Calibration::trust(int slot) const {
  const Record& request = requests_[slot];
  const float luck = 0.75F * std::sqrt(std::min(request.expected, request.hits + 1));
  const float excess = request.hits - request.expected;
  return std::min(1 + (excess - std::clamp(excess, -luck, luck)) / (request.expected + kRequestPrior),
                  kMostTrust);
}

void Calibration::age() {
  for (auto& row : bins_) {
    for (Record& bin : row) bin.fade(kAgeing);
  }
}

void Calibration::learn(int slot, const DraftTree& tree, const Outcome& outcome) {
  Record& request = requests_[slot];
  request.fade(tree.consulted ? kRequestFading : kAgeing);
  for (int step = 0; step < outcome.count; ++step) {
    for (int node = outcome.path[step] + 1; node < tree.size + tree.trimmed; ++node) {
      if (tree.parent[node] != outcome.path[step]) continue;
      const DraftConfidence confidence = tree.confidence[node];
      const bool hit = tree.token[node] == outcome.samples[step].token;
      if (confidence.lookup > 0) record(confidence.of_lookup(), hit);
      if (confidence.neural == 0) continue;
      request.expected += steering_.chance(confidence.claimed(), confidence);
      request.hits += hit ? 1 : 0;
      record(confidence, hit);
    }
  }
}

void Calibration::record(DraftConfidence confidence, bool hit) {
  const float claimed = confidence.claimed();
  Record& bin = bins_[confidence.lookup_bin()][confidence.neural_bin()];
  bin.fade(1 - claimed / kBinMemory);
  bin.expected += claimed;
  bin.hits += hit ? 1 : 0;
  steering_.bias[confidence.lookup_bin()][confidence.neural_bin()] =
      (bin.hits - bin.expected) / (bin.expected + kBinPrior);
}

}  // namespace forerun
