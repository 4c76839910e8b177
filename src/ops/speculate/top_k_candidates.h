#pragma once

#include "ops/speculate/threshold.h"

// A small top-k leaves few tokens of a large vocabulary. Two passes copy them out, with a few more, and the
// filters and the draw then read only the copy.
namespace forerun {

// Tokens and their logits, in any order.
struct TopKCandidates {
  static constexpr int kRoom = 1024;
  static constexpr int kLargestTopK = kRoom / 8;  // each of up to 8 squads may add about as many

  alignas(16) float logits[kRoom];
  Token tokens[kRoom];
  std::uint32_t size;

  HOST_DEVICE Ranking ranked_as(const Ranking& all, int count) const {
    return {logits, count, all.best, all.inverse_temperature, tokens};
  }
};

// What a thread block shares while its team samples.
struct SampleRoom {
  Histogram histogram;
  TopKCandidates candidates;
};

// A key that bounds the top `count` tokens, if that many have keys. Each block finds the best token in each
// of kRoom parts of its share, and ranks those.
template <class Team>
HOST_DEVICE std::uint64_t top_k_bound(Team& team, const Ranking& ranking, int count, SampleRoom& room) {
  auto& squad = team.squad();
  TopKCandidates& bests = room.candidates;
  for (int part = squad.rank(); part < TopKCandidates::kRoom; part += squad.size())
    bests.logits[part] = -INFINITY;
  team.for_each(ranking.values, ranking.size, [&](float logit, int token) {
    const int part = squad.rank() + token % (TopKCandidates::kRoom / squad.size()) * squad.size();
    if (logit > bests.logits[part]) bests.logits[part] = logit, bests.tokens[part] = token;
  });
  squad.sync();
  const Ranking ranked = bests.ranked_as(ranking, TopKCandidates::kRoom);
  return ~team.max(~find_threshold(squad, ranked, kLastKey, {count, 0}, room.histogram));
}

// Copies a prefix of the ranking that includes the top `count` tokens to the first block's room.candidates.
// Returns its size, or 0 if nothing was copied or it does not fit.
template <class Team>
HOST_DEVICE int copy_top_k_candidates(Team& team, const Ranking& ranking, int count, SampleRoom& room) {
  if (count <= 0 || count > TopKCandidates::kLargestTopK || ranking.size <= TopKCandidates::kRoom) return 0;
  const std::uint64_t bound = top_k_bound(team, ranking, count, room);
  if (team.rank() == 0) room.candidates.size = 0;
  team.sync();
  TopKCandidates& candidates = team.first_squads(room.candidates);
  team.for_each(ranking.values, ranking.size, [&](float logit, int token) {
    if (!ranking.may_reach(logit, bound) || ranking.key(logit, token) > bound) return;
    if (const std::uint32_t place = team.add(&candidates.size, 1U); place < TopKCandidates::kRoom)
      candidates.logits[place] = logit, candidates.tokens[place] = token;
  });
  team.sync();
  const std::uint64_t size = team.max(team.in_first_squad() ? room.candidates.size : 0);
  return size <= TopKCandidates::kRoom ? static_cast<int>(size) : 0;
}

}  // namespace forerun
