#include "schedule/calibration.h"

#include <algorithm>

namespace forerun {
namespace {

// All in hits: how many speak for a drafter's claims before any is seen, and how many a bin remembers.
constexpr float kBinPrior = 3;
constexpr float kRequestPrior = 6;
constexpr float kBinMemory = 150;

constexpr float kRequestFading = 0.98F;  // in each round
constexpr float kMostTrust = 1.25F;

}  // namespace

float Calibration::trust(int slot) const {
  return std::min(requests_[slot].ratio(kRequestPrior), kMostTrust);
}

void Calibration::learn(int slot, const DraftTree& tree, const Outcome& outcome) {
  Record& request = requests_[slot];
  request.fade(kRequestFading);
  for (int step = 0; step < outcome.count; ++step) {
    for (int node = outcome.path[step] + 1; node < tree.size + tree.trimmed; ++node) {
      if (tree.parent[node] != outcome.path[step]) continue;
      const Clues clues = tree.clues[node];
      const bool hit = tree.token[node] == outcome.picks[step].token;
      if (clues.lookup > 0) record({clues.lookup, 0}, static_cast<float>(clues.lookup) / 255, hit);
      if (clues.neural == 0) continue;
      const float claimed = static_cast<float>(std::max(clues.lookup, clues.neural)) / 255;
      request.expected += steering_.chance(claimed, clues);
      request.hits += hit ? 1 : 0;
      // What this request's trust explains is no fault of the bin.
      record(clues, claimed * trust(slot), hit);
    }
  }
}

void Calibration::record(Clues clues, float claimed, bool hit) {
  Record& bin = bins_[clues.lookup_bin()][clues.neural_bin()];
  bin.fade(1 - claimed / kBinMemory);
  bin.expected += claimed;
  bin.hits += hit ? 1 : 0;
  steering_.bias[clues.lookup_bin()][clues.neural_bin()] = bin.ratio(kBinPrior) - 1;
}

}  // namespace forerun
