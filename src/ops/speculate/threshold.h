#pragma once

#include <cmath>
#include <cstdint>

#include "base/bf16.h"
#include "forerun/token.h"

// Top-k and top-p by radix select, as a threshold on a total order of the tokens. All sums are integers, so
// the result does not depend on the order in which a team adds them.
namespace forerun {

constexpr int kTokenBits = 21;
constexpr int kDigitBits = 11;
constexpr int kBuckets = 1 << kDigitBits;
constexpr int kShortlist = 256;
constexpr std::uint64_t kLastKey = ~std::uint64_t{0};

// A token this far below the best, after temperature, has no mass, and no noise lifts it to the top.
constexpr float kMaxGap = 32;

// Orders processed logits by integer keys: the best token has the lowest key, and ties go by id.
struct Ranking {
  const float* values;
  int size;
  float best;
  float inverse_temperature;
  const Token* tokens = nullptr;  // the token of each value; null if the values cover the whole vocabulary

  HOST_DEVICE Token token(int index) const { return tokens != nullptr ? tokens[index] : index; }
  HOST_DEVICE float gap(float logit) const { return (best - logit) * inverse_temperature; }
  // A quick filter: false beyond kMaxGap, where tokens have no key, and for most keys above `limit`.
  HOST_DEVICE bool may_reach(float logit, std::uint64_t limit) const {
    return gap(logit) < static_cast<float>((limit >> (32 + kTokenBits)) + 1) * (kMaxGap / kBuckets);
  }

  // The leading radix digit is the quantised gap, which spreads tokens over the buckets better than a float's
  // top bits.
  HOST_DEVICE std::uint64_t key(float logit, int index) const {
    const std::uint64_t coarse = static_cast<std::uint32_t>(gap(logit) * (kBuckets / kMaxGap));
    const std::uint32_t bits = bits_of(logit + 0.0F);  // -0 ties with 0
    const std::uint32_t falling = (bits >> 31) != 0 ? bits : ~bits & 0x7fffffffU;
    return (coarse << 32 | falling) << kTokenBits | static_cast<std::uint64_t>(token(index));
  }

  HOST_DEVICE std::uint64_t mass(float logit) const {
    return static_cast<std::uint64_t>(expf(-gap(logit)) * 0x1p40F);
  }
};

// What a team shares while it finds one threshold.
struct Histogram {
  std::uint64_t mass[kBuckets];
  std::uint32_t count[kBuckets];
  std::uint64_t shortlist[kShortlist];
  std::uint64_t shortlist_weight[kShortlist];
  std::uint32_t listed;
  int bucket;            // where the running weight reaches the goal
  std::uint64_t before;  // the weight of the buckets before it
};

struct Cutoff {
  int top_k;
  float top_p;  // applies only if top_k is 0
};

// Calls visit(value, key) for this thread's part of the tokens that have a key in [low, high].
HOST_DEVICE void for_each_ranked(auto& team, const auto& ranking, std::uint64_t low, std::uint64_t high,
                                 auto visit) {
  team.for_each(ranking.values, ranking.size, [&](float value, int token) {
    if (!ranking.may_reach(value, high)) return;
    const std::uint64_t key = ranking.key(value, token);
    if (key >= low && key <= high) visit(value, key);
  });
}

// A quick bound for a small top-k: the worst key among each thread's best. At least team.size() tokens have
// keys up to it.
HOST_DEVICE std::uint64_t rough_threshold(auto& team, const auto& ranking, std::uint64_t limit) {
  float top = -INFINITY;
  int first = 0;
  team.for_each(ranking.values, ranking.size, [&](float value, int token) {
    if (value > top) first = token;
    top = fmaxf(top, value);
  });
  const bool has_one = top > -INFINITY && ranking.may_reach(top, limit);
  return lesser(team.max(has_one ? ranking.key(top, first) : limit), limit);
}

// Returns the key of the last token that the cutoff keeps, among those with keys up to `limit`. Radix select
// narrows the range until few tokens are left, which are then compared in pairs. `ranking` is a Ranking, or
// has its interface.
HOST_DEVICE std::uint64_t find_threshold(auto& team, const auto& ranking, std::uint64_t limit, Cutoff cutoff,
                                         Histogram& shared) {
  const bool by_mass = cutoff.top_k == 0;
  const auto weight_of = [&](int bucket) { return by_mass ? shared.mass[bucket] : shared.count[bucket]; };
  std::uint64_t low = 0;
  std::uint64_t high = !by_mass && cutoff.top_k < team.size() ? rough_threshold(team, ranking, limit) : limit;
  std::uint64_t goal = cutoff.top_k;                         // the weight still to keep, from `low` on
  for (int shift = 64 - kDigitBits;; shift -= kDigitBits) {  // ends by shift 0, where a bucket is one token
    shift = greater(shift, 0);
    team.sync();
    for (int bucket = team.rank(); bucket < kBuckets; bucket += team.size())
      shared.mass[bucket] = shared.count[bucket] = 0;
    if (team.rank() == 0) shared.listed = 0;
    team.sync();
    for_each_ranked(team, ranking, low, high, [&](float value, std::uint64_t key) {
      const auto bucket = static_cast<int>((key - low) >> shift);
      team.add(&shared.count[bucket], 1U);
      if (by_mass) team.add(&shared.mass[bucket], ranking.mass(value));
    });
    team.sync();

    const int own = kBuckets / team.size();
    std::uint64_t own_weight = 0;
    for (int i = 0; i < own; ++i) own_weight += weight_of(team.rank() * own + i);
    std::uint64_t total = 0;
    std::uint64_t before = team.sum_before(own_weight, total);
    if (goal == 0)
      goal = greater<std::uint64_t>(
          static_cast<std::uint64_t>(ceil(static_cast<double>(total) * cutoff.top_p)), 1);
    if (goal > total) return limit;
    for (int bucket = team.rank() * own; bucket < (team.rank() + 1) * own; before += weight_of(bucket++)) {
      if (before >= goal || before + weight_of(bucket) < goal) continue;
      shared.bucket = bucket;
      shared.before = before;
    }
    team.sync();
    goal -= shared.before;
    low += static_cast<std::uint64_t>(shared.bucket) << shift;
    high = lesser(high, low + ((std::uint64_t{1} << shift) - 1));
    if (shared.count[shared.bucket] <= kShortlist) break;
  }

  for_each_ranked(team, ranking, low, high, [&](float value, std::uint64_t key) {
    const std::uint32_t place = team.add(&shared.listed, 1U);
    shared.shortlist[place] = key;
    shared.shortlist_weight[place] = by_mass ? ranking.mass(value) : 1;
  });
  team.sync();
  const auto listed = static_cast<int>(shared.listed);
  std::uint64_t last_kept = 0;
  for (int i = team.rank(); i < listed; i += team.size()) {
    std::uint64_t before = 0;
    for (int j = 0; j < listed; ++j)
      before += shared.shortlist[j] < shared.shortlist[i] ? shared.shortlist_weight[j] : 0;
    if (before < goal) last_kept = greater(last_kept, shared.shortlist[i]);
  }
  return team.max(last_kept);
}

}  // namespace forerun
