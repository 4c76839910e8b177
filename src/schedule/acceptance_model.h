#pragma once

#include <array>
#include <span>
#include <vector>

#include "state/draft_profile.h"
#include "state/draft_tree.h"

namespace forerun {

// How many drafts a turn can expect to have accepted, by the rows that turns get on average and the depth of
// the neural drafter. It is the mean over recent rounds, each with its rows given to its likeliest nodes.
class AcceptanceModel {
 public:
  // Rows for each turn, without its root.
  static constexpr std::array kShares{0.0, 1.0 / 16, 1.0 / 8, 0.25, 0.5,  1.0,  2.0,  3.0, 4.0,
                                      5.0, 7.0,      11.0,    15.0, 23.0, 31.0, 47.0, 63.0};
  using Curve = std::array<double, kShares.size()>;

  // The choices, rising from 0.
  explicit AcceptanceModel(std::vector<int> depths);

  const std::vector<int>& depths() const { return depths_; }
  Curve curve(int choice) const;
  // Where levels stop early: the work for one turn that goes with the deepest curve.
  const DraftWork& usual_work() const { return usual_work_; }
  static double at(const Curve& curve, double share);

  // The trees of one round, of which the neural drafter was asked to grow the first `neural` to `depth`.
  void learn(std::span<const DraftTree* const> trees, int neural, const DraftControl& control, int depth,
             const DraftWork& work);

 private:
  struct Mean {
    Curve curve{};
    double weight = 0;
    int rounds = 0;

    // Returns the share that the round gets.
    double add(const Curve& seen, std::size_t seqs);
  };

  std::vector<int> depths_;
  std::vector<Mean> steps_;  // what each choice adds to the one before, on the same trees
  DraftWork usual_work_{1, 3, 3};
};

}  // namespace forerun
