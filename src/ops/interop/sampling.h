#pragma once

#include "ops/interop/items.h"
#include "ops/speculate/sample.h"

namespace forerun::interop {

// A value for each row, or one for all.
template <class T>
struct PerRow {
  DeviceSpan<T> each;
  T all;

  HOST_DEVICE T operator[](int row) const { return each.data != nullptr ? each[row] : all; }
};

// Gumbel-max sampling keyed by seed and position, as in SampleOp. One item is a row of logits.
struct SampleKeyedOp {
  Matrix logits;
  DeviceSpan<std::uint64_t> seeds;
  DeviceSpan<int> positions;
  PerRow<float> temperature;
  PerRow<int> top_k;
  PerRow<float> top_p;
  PerRow<float> min_p;
  DeviceSpan<Token> tokens;
  DeviceSpan<float> logprobs;

  int items() const { return logits.rows; }
  int vocabulary() const { return logits.cols; }

  HOST_DEVICE void operator()(auto& team, int row, SampleWorkspace& work) const {
    const float* raw = logits.row<float>(row);
    const LogitSummary summary = team.summarize(raw, logits.cols);
    const Sampling sampling{seeds[row], temperature[row], top_k[row], fmaxf(top_p[row], 0), min_p[row]};
    const Token token = sample(team, raw, logits.cols, summary.best, sampling, positions[row], work);
    if (team.rank() != 0) return;
    tokens[row] = token;
    logprobs[row] = summary.logprob_of(raw[token]);
  }
};

// Classic rejection sampling: draft x is accepted if u * q(x) < p(x). The first rejected draft is replaced by
// a draw from max(p - q, 0), and a chain that is accepted whole gets a bonus token from p. One item is a
// chain.
struct RejectChainsOp {
  Grid<Token> drafts;
  DeviceSpan<int> draft_counts;  // optional; by default every chain is full
  Matrix target;                 // p, with a row more for each chain than q
  Matrix drafter;                // q
  DeviceSpan<std::uint64_t> seeds;
  DeviceSpan<int> positions;  // of the first draft
  Grid<Token> tokens;
  Grid<int> path;
  DeviceSpan<int> counts;

  int items() const { return tokens.rows; }
  int vocabulary() const { return target.cols; }

  // A drafter may have sampled with this position's Gumbel noise, and reusing that would bias the result.
  // That noise is indexed by token id, so the two draws here use indices beyond all ids.
  HOST_DEVICE std::uint64_t noise(int i, int step, int use) const {
    return random_bits(noise_key(seeds[i], static_cast<int>(0U + positions[i] + step)), (1ULL << 32) + use);
  }

  HOST_DEVICE void operator()(auto& team, int i, SampleWorkspace& /*work*/) const {
    const int size = draft_counts.data != nullptr ? clamp(draft_counts[i], 0, drafts.cols) : drafts.cols;
    const auto p = [&](int step) { return target.row<float>(i * tokens.cols + step); };
    const auto q = [&](int step) { return drafter.row<float>(i * drafts.cols + step); };
    int accepted = 0;
    for (; accepted < size; ++accepted) {
      const Token x = drafts[i][accepted];
      const float u = random_fraction(noise(i, accepted, 0), 0);
      if (!is_index(x, target.cols) || !(u * q(accepted)[x] < p(accepted)[x])) break;
    }
    const std::uint64_t key = noise(i, accepted, 1);
    const bool is_rejected = accepted < size && is_index(drafts[i][accepted], target.cols);
    std::uint64_t winner = is_rejected ? draw(team, p(accepted), q(accepted), key) : 0;
    if (winner == 0) winner = draw(team, p(accepted), nullptr, key);  // rounding may leave p - q no mass
    for (int step = team.rank(); step < tokens.cols; step += team.size()) {
      tokens[i][step] = step < accepted ? drafts[i][step] : step == accepted ? token_of(winner) : -1;
      path[i][step] = step <= accepted ? step : -1;
    }
    if (team.rank() == 0) counts[i] = accepted + 1;
  }

  // Gumbel-max over max(p - q, 0), or over p if q is null. Returns an argmax_key(), or 0 if it has no mass.
  HOST_DEVICE std::uint64_t draw(auto& team, const float* p, const float* q, std::uint64_t key) const {
    GumbelRace race{key};
    team.for_each(p, target.cols, [&](float mass, int token) {
      if (q != nullptr) mass -= q[token];
      if (mass > 0) race.enter(token, -logf(mass));
    });
    return team.max(race.winner);
  }
};

}  // namespace forerun::interop
