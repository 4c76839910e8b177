#pragma once

#include "ops/speculate/threshold.h"

// A small top-k leaves few tokens of a large vocabulary. Two passes copy them out, with a few more, and the
// filters and the draw then read only the copy.
namespace forerun {

// Tokens and their logits, in any order.
struct TopKCandidates {
  static constexpr int kCapacity = 1024;
  static constexpr int kMaxTopK = kCapacity / 8;  // each of up to 8 blocks may add about as many

  alignas(16) float logits[kCapacity];
  Token tokens[kCapacity];
  std::uint32_t size;

  HOST_DEVICE Ranking ranked_as(const Ranking& all, int count) const {
    return {logits, count, all.best, all.inverse_temperature, tokens};
  }
};

// What a thread block shares while its team samples.
struct SampleWorkspace {
  Histogram histogram;
  TopKCandidates candidates;
};

// Returns an upper bound on the keys of the top `count` tokens. Each block cuts its share of the vocabulary
// into kCapacity parts, and ranks only the best token of each.
HOST_DEVICE std::uint64_t top_k_bound(auto& team, const Ranking& ranking, int count, SampleWorkspace& work) {
  auto& block = team.block();
  TopKCandidates& bests = work.candidates;
  for (int part = block.rank(); part < TopKCandidates::kCapacity; part += block.size())
    bests.logits[part] = -INFINITY;
  team.for_each(ranking.values, ranking.size, [&](float logit, int token) {
    const int part = block.rank() + token % (TopKCandidates::kCapacity / block.size()) * block.size();
    if (logit > bests.logits[part]) bests.logits[part] = logit, bests.tokens[part] = token;
  });
  block.sync();
  const Ranking ranked = bests.ranked_as(ranking, TopKCandidates::kCapacity);
  return ~team.max(~find_threshold(block, ranked, kLastKey, {count, 0}, work.histogram));
}

// Copies a prefix of the ranking that includes the top `count` tokens to the first block's work.candidates.
// Returns its size, or 0 if nothing was copied or it does not fit.
HOST_DEVICE int copy_top_k_candidates(auto& team, const Ranking& ranking, int count, SampleWorkspace& work) {
  if (count <= 0 || count > TopKCandidates::kMaxTopK || ranking.size <= TopKCandidates::kCapacity) return 0;
  const std::uint64_t bound = top_k_bound(team, ranking, count, work);
  if (team.rank() == 0) work.candidates.size = 0;
  team.sync();
  TopKCandidates& candidates = team.of_first_block(work.candidates);
  team.for_each(ranking.values, ranking.size, [&](float logit, int token) {
    if (!ranking.may_reach(logit, bound) || ranking.key(logit, token) > bound) return;
    if (const std::uint32_t place = team.add(&candidates.size, 1U); place < TopKCandidates::kCapacity)
      candidates.logits[place] = logit, candidates.tokens[place] = token;
  });
  team.sync();
  const std::uint64_t size = team.max(team.in_first_block() ? work.candidates.size : 0);
  return size <= TopKCandidates::kCapacity ? static_cast<int>(size) : 0;
}

}  // namespace forerun
