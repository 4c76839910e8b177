#include "schedule/acceptance_model.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace forerun {
namespace {

using Curve = AcceptanceModel::Curve;

constexpr double kDecay = 0.97;         // per round, of the weight of earlier rounds
constexpr double kLeastWeight = 2;      // of all earlier rounds together; a new sequence weighs 1
constexpr std::size_t kMostWeight = 8;  // of one round

// The expected accepted drafts of these trees, had the neural drafter stopped at `depth`.
Curve curve_of(std::span<const DraftTree* const> trees, const DraftControl& control, int depth) {
  std::vector<float> all;
  for (const DraftTree* tree : trees) {
    std::array<float, kMaxNodes> scores{1};
    for (int node = 1; node < tree->size + tree->trimmed; ++node) {
      const DraftConfidence copied = tree->confidence[node].of_lookup();
      scores[node] = tree->depth[node] <= depth
                         ? tree->score[node]
                         : scores[tree->parent[node]] * control.chance(copied.claimed(), copied);
      if (scores[node] > 0) all.push_back(scores[node]);
    }
  }
  std::ranges::sort(all, std::greater());
  const auto seqs = static_cast<double>(trees.size());
  Curve curve{};
  double sum = 0;
  for (std::size_t i = 0, taken = 0; i < curve.size(); ++i) {
    const double rows = AcceptanceModel::kRowsPerSeq[i] * seqs;
    while (taken < all.size() && static_cast<double>(taken + 1) <= rows) sum += all[taken++];
    curve[i] = (sum + (taken < all.size() ? all[taken] * (rows - static_cast<double>(taken)) : 0)) / seqs;
  }
  return curve;
}

}  // namespace

// The prior: each drafter proposes a chain whose tokens are accepted with a fixed probability.
AcceptanceModel::AcceptanceModel(std::vector<int> depths)
    : depths_(std::move(depths)), steps_(depths_.size()) {
  const auto add_node = [](Curve& curve, int depth, double chance) {
    for (std::size_t i = 0; i < curve.size(); ++i)
      curve[i] += chance * std::clamp(kRowsPerSeq[i] - (depth - 1), 0.0, 1.0);
  };
  for (int depth = 1; depth < kNearKeys; ++depth)
    add_node(steps_[0].curve, depth, 0.1 * std::pow(0.8, depth));
  for (std::size_t i = 1; i < depths_.size(); ++i) {
    for (int depth = depths_[i - 1] + 1; depth <= depths_[i]; ++depth)
      add_node(steps_[i].curve, depth, std::pow(0.75, depth));
  }
}

Curve AcceptanceModel::curve(int choice) const {
  Curve sum{};
  for (int i = 0; i <= choice; ++i) std::ranges::transform(sum, steps_[i].curve, sum.begin(), std::plus());
  // The steps are measured in different rounds, so their sum could exceed one token for each row.
  std::ranges::transform(sum, kRowsPerSeq, sum.begin(),
                         [](double tokens, double rows) { return std::min(tokens, 0.98 * rows); });
  return sum;
}

double AcceptanceModel::at(const Curve& curve, double rows_per_seq) {
  const auto i = std::ranges::upper_bound(kRowsPerSeq, rows_per_seq) - kRowsPerSeq.begin();
  if (i == std::ssize(kRowsPerSeq)) return curve.back();
  return std::lerp(curve[i - 1], curve[i],
                   (rows_per_seq - kRowsPerSeq[i - 1]) / (kRowsPerSeq[i] - kRowsPerSeq[i - 1]));
}

double AcceptanceModel::Mean::add(const Curve& seen, std::size_t seqs) {
  const auto own = static_cast<double>(std::min(seqs, kMostWeight));
  // The first rounds' scores were not calibrated yet, so they fade faster.
  rounds = std::min(rounds + 1, 1000);
  weight = std::max(std::min(weight, own * rounds / 5), kLeastWeight * rounds / (rounds + 8)) + own;
  for (std::size_t i = 0; i < curve.size(); ++i) curve[i] += (seen[i] - curve[i]) * own / weight;
  return own / weight;
}

void AcceptanceModel::learn(std::span<const DraftTree* const> trees, int neural, const DraftControl& control,
                            int depth, const DraftWork& work) {
  if (trees.empty()) return;
  for (Mean& step : steps_) step.weight *= kDecay;
  steps_[0].add(curve_of(trees, control, 0), trees.size());

  const auto grown = trees.first(neural);
  if (grown.empty()) return;
  Curve before = curve_of(grown, control, 0);
  for (std::size_t i = 1; i < depths_.size() && depths_[i] <= depth; ++i) {
    const Curve after = curve_of(grown, control, depths_[i]);
    std::ranges::transform(after, before, before.begin(), std::minus());
    const double weight = steps_[i].add(std::exchange(before, after), grown.size());
    usual_work_.seqs = std::lerp(usual_work_.seqs, work.seqs / neural, weight);
    usual_work_.levels = std::lerp(usual_work_.levels, work.levels, weight);
    usual_work_.rows = std::lerp(usual_work_.rows, work.rows / neural, weight);
  }
}

}  // namespace forerun
