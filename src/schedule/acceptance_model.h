#pragma once

#include <array>
#include <span>
#include <vector>

#include "state/draft_profile.h"
#include "state/draft_tree.h"

namespace forerun {

// Predicts the accepted drafts per sequence, from the mean draft rows per sequence and the neural
// drafter's depth. It averages recent rounds, assuming that each gave its rows to its likeliest nodes.
class AcceptanceModel {
 public:
  // The points at which a Curve is sampled: mean draft rows per sequence, without the root.
  static constexpr std::array kRowsPerSeq{0.0, 1.0 / 16, 1.0 / 8, 0.25, 0.5,  1.0,  2.0,  3.0, 4.0,
                                          5.0, 7.0,      11.0,    15.0, 23.0, 31.0, 47.0, 63.0};
  using Curve = std::array<double, kRowsPerSeq.size()>;

  // `depths` lists the depths that the controller may choose, ascending from 0. A `choice` indexes it.
  explicit AcceptanceModel(std::vector<int> depths);

  const std::vector<int>& depths() const { return depths_; }
  Curve curve(int choice) const;
  // The drafter's mean work for one sequence at the greatest depth, where drafting may stop early.
  const DraftWork& usual_work() const { return usual_work_; }
  static double at(const Curve& curve, double rows_per_seq);

  // Learns from one round. The neural drafter was asked to expand the first `neural` trees to `depth`.
  void learn(std::span<const DraftTree* const> trees, int neural, const DraftControl& control, int depth,
             const DraftWork& work);

 private:
  struct Mean {
    Curve curve{};
    double weight = 0;
    int rounds = 0;

    // Adds a round to the moving average, and returns the round's share of it.
    double add(const Curve& seen, std::size_t seqs);
  };

  std::vector<int> depths_;
  std::vector<Mean> steps_;  // each depth's gain over the previous one, on the same trees
  DraftWork usual_work_{1, 3, 3};
};

}  // namespace forerun
