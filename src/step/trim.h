#pragma once

#include "base/bf16.h"
#include "step/batch.h"

// Gives a round's rows to the likeliest nodes of all its dynamic trees. A tree's nodes go by falling score,
// so each tree keeps a prefix.
namespace forerun {

struct TrimJob {
  DeviceSpan<Turn> turns;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<Steering> steering;
};

// The upper bits of a score, which order like it. Within a grade, earlier turns go first.
constexpr int kGradeBits = 16;
HOST_DEVICE inline int grade_of(float score) { return static_cast<int>(bits_of(score) >> (30 - kGradeBits)); }

// One team does the whole job.
template <class Team>
HOST_DEVICE void trim(Team& team, const TrimJob& job) {
  const auto count_from = [&](int grade) {
    std::uint64_t own = 0;
    for (int i = team.rank(); i < job.turns.size * kMaxNodes; i += team.size()) {
      const DraftTree& tree = job.trees[i / kMaxNodes];
      const int node = i % kMaxNodes;
      if (node > 0 && node < tree.size && !job.turns[i / kMaxNodes].is_static &&
          grade_of(tree.score[node]) >= grade)
        ++own;
    }
    std::uint64_t total = 0;
    team.sum_before(own, total);
    return static_cast<int>(total);
  };
  const int rows = job.steering[0].draft_rows;
  if (count_from(0) <= rows) return;
  int too_low = 0;
  for (int bit = 1 << (kGradeBits - 1); bit > 0; bit /= 2)
    too_low += count_from(too_low + bit) > rows ? bit : 0;
  const int for_ties = rows - count_from(too_low + 1);

  const int first = job.turns.size * team.rank() / team.size();
  const int last = job.turns.size * (team.rank() + 1) / team.size();
  std::uint64_t ties = 0;
  for (int turn = first; turn < last; ++turn) {
    for (int node = 1; node < job.trees[turn].size && !job.turns[turn].is_static; ++node)
      ties += grade_of(job.trees[turn].score[node]) == too_low ? 1 : 0;
  }
  std::uint64_t all_ties = 0;
  int left = for_ties - static_cast<int>(team.sum_before(ties, all_ties));
  for (int turn = first; turn < last; ++turn) {
    if (job.turns[turn].is_static) continue;
    DraftTree& tree = job.trees[turn];
    int kept = 1;
    while (kept < tree.size && grade_of(tree.score[kept]) > too_low) ++kept;
    for (; kept < tree.size && grade_of(tree.score[kept]) == too_low && left > 0; --left) ++kept;
    tree.trimmed = tree.size - kept;
    tree.size = kept;
  }
}

}  // namespace forerun
