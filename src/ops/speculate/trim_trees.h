#pragma once

#include "base/bf16.h"
#include "ops/team.h"
#include "state/batch.h"

// Trims the round's dynamic trees to the row budget, keeping the likeliest nodes of all. A tree's nodes are
// sorted by falling score, so each tree keeps a prefix.
namespace forerun {

struct TrimTreesOp {
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<DraftControl> control;
};

// Scores are bucketed by their upper bits: 256 buckets for each halving, down to 2^-16. Within a bucket,
// earlier sequences win.
constexpr int kScoreBuckets = 4096;
HOST_DEVICE inline int score_bucket(float score) {
  const auto below_one = static_cast<int>((bits_of(1.0F) >> 15) - (bits_of(score) >> 15));
  return kScoreBuckets - lesser(greater(below_one, 1), kScoreBuckets);
}

struct ScoreHistogram {
  std::uint32_t nodes[kScoreBuckets];
  int too_low;   // the highest bucket whose nodes do not all get a row
  int for_ties;  // the rows that are left for that bucket
};

// Finds the bucket at which the rows run out. Returns false if every node gets a row.
HOST_DEVICE bool find_last_bucket(auto& team, int rows, ScoreHistogram& histogram) {
  const ThreadRange own(team, kScoreBuckets);
  std::uint64_t nodes = 0;
  for (int bucket = own.first; bucket < own.end; ++bucket) nodes += histogram.nodes[bucket];
  std::uint64_t total = 0;
  const std::uint64_t worse = team.sum_before(nodes, total);
  if (static_cast<int>(total) <= rows) return false;
  int left = rows - static_cast<int>(total - worse - nodes);
  if (left >= 0 && left < static_cast<int>(nodes)) {
    int bucket = own.end - 1;
    for (; static_cast<int>(histogram.nodes[bucket]) <= left; --bucket)
      left -= static_cast<int>(histogram.nodes[bucket]);
    histogram.too_low = bucket;
    histogram.for_ties = left;
  }
  team.sync();
  return true;
}

// TrimTreesOp, run by a single team.
HOST_DEVICE void trim_to_budget(auto& team, const TrimTreesOp& op, ScoreHistogram& histogram) {
  const ThreadRange own(team, op.seqs.size);
  const auto for_each_bucket = [&](int seq, auto visit) {
    const int size = op.seqs[seq].is_static ? 0 : op.trees[seq].size;
    for (int node = 1; node < size; ++node) visit(score_bucket(op.trees[seq].score[node]));
  };
  for (int bucket = team.rank(); bucket < kScoreBuckets; bucket += team.size()) histogram.nodes[bucket] = 0;
  team.sync();
  const int least_bucket = score_bucket(op.control[0].least_score);
  std::uint64_t worthy = 0;
  for (int seq = own.first; seq < own.end; ++seq) {
    for_each_bucket(seq, [&](int bucket) {
      team.add(&histogram.nodes[bucket], 1U);
      worthy += bucket >= least_bucket ? 1 : 0;
    });
  }
  std::uint64_t all_worthy = 0;
  team.sum_before(worthy, all_worthy);
  team.sync();
  if (!find_last_bucket(team, lesser(op.control[0].draft_rows, static_cast<int>(all_worthy)), histogram))
    return;

  const int too_low = histogram.too_low;
  std::uint64_t ties = 0;
  for (int seq = own.first; seq < own.end; ++seq)
    for_each_bucket(seq, [&](int bucket) { ties += bucket == too_low ? 1 : 0; });
  std::uint64_t all_ties = 0;
  int left = histogram.for_ties - static_cast<int>(team.sum_before(ties, all_ties));
  for (int seq = own.first; seq < own.end; ++seq) {
    int dropped = 0;
    for_each_bucket(
        seq, [&](int bucket) { dropped += bucket < too_low || (bucket == too_low && left-- <= 0) ? 1 : 0; });
    op.trees[seq].size -= op.trees[seq].trimmed = dropped;
  }
}

}  // namespace forerun
