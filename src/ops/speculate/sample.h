#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "base/random.h"
#include "ops/speculate/top_k_candidates.h"
#include "state/batch.h"

// Gumbel-max sampling: the target's token at a node is the argmax of its processed logits plus Gumbel noise
// keyed by seed, position and token. That is an exact sample, and the same one whatever was drafted.
namespace forerun {

struct SampleOp {
  Sequences sequences;
  Batch batch;
  DeviceSpan<DraftTree> trees;
  Matrix logits;
  DeviceSpan<SampledToken> samples;  // one for each row of logits
  void* scratch;                     // Backend::sample_scratch_bytes()
  // Grammar bitmasks, by row of logits: a set bit allows the token. Read only if Sampling::is_masked.
  DeviceTable<std::uint32_t> masks;
};

struct LogitSummary {
  Token best;     // the argmax; ties go to the lowest id
  float top;      // its logit
  float log_sum;  // log of the sum of exp(logit - top)

  HOST_DEVICE float logprob_of(float logit) const { return logit - top - log_sum; }
};

// One team's part of SampleOp::scratch.
struct SampleScratch {
  float* logits;
  std::uint32_t* uses;  // by token: twice its count in the output, plus 1 if it is in the prompt

  static constexpr std::size_t bytes(int vocabulary) {
    return std::size_t{8} * round_up(vocabulary, kStrideUnit);
  }

  HOST_DEVICE SampleScratch(const SampleOp& op, int team_number)
      : logits(static_cast<float*>(op.scratch) + std::int64_t{2} * team_number * op.logits.stride),
        uses(reinterpret_cast<std::uint32_t*>(logits + op.logits.stride)) {}
};

// Packs a value and a token so that an integer max is an argmax, with ties going to the lower id.
HOST_DEVICE inline std::uint64_t argmax_key(float value, Token token) {
  const std::uint32_t bits = bits_of(value + 0.0F);
  const std::uint32_t rising = (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
  return std::uint64_t{rising} << 32 | ~static_cast<std::uint32_t>(token);
}

HOST_DEVICE inline float value_of(std::uint64_t argmax_key) {
  const auto rising = static_cast<std::uint32_t>(argmax_key >> 32);
  return float_from_bits((rising >> 31) != 0 ? rising & 0x7fffffffU : ~rising);
}

HOST_DEVICE inline Token token_of(std::uint64_t argmax_key) {
  return static_cast<Token>(~argmax_key & 0xffffffffU);
}

// Counts the tokens up to a node, for penalties. Nothing is kept between rounds, so a rejected draft leaves
// no trace.
HOST_DEVICE void count_uses(auto& team, const SampleOp& op, int run, int node, std::uint32_t* uses) {
  const int slot = op.batch.runs[run].slot;
  const Sequence& sequence = op.sequences.slots[slot];
  const DeviceSpan<Token> text = op.sequences.tokens[slot];
  for (int token = team.rank(); token < op.logits.cols; token += team.size()) uses[token] = 0;
  team.sync();
  for (int i = team.rank(); i < sequence.prompt_length; i += team.size()) uses[text[i]] = 1;
  team.sync();
  for (int i = sequence.prompt_length + team.rank(); i < sequence.length; i += team.size())
    team.add(&uses[text[i]], 2U);
  const DraftTree& tree = op.trees[run];
  for (; team.rank() == 0 && node > 0; node = tree.parent[node]) team.add(&uses[tree.token[node]], 2U);
  team.sync();
}

// Writes the logits after bias and penalties to the scratch.
HOST_DEVICE void adjust_logits(auto& team, const SampleOp& op, int run, int node, SampleScratch scratch) {
  const int slot = op.batch.runs[run].slot;
  const Sampling sampling = op.sequences.slots[slot].sampling;
  const float* raw = op.logits.row<float>(op.batch.runs[run].first_logit + node);
  for (int token = team.rank(); token < op.logits.cols; token += team.size())
    scratch.logits[token] = raw[token];
  team.sync();
  const DeviceSpan<TokenBias> biases = op.sequences.biases[slot];
  for (int i = team.rank(); i < sampling.bias_count; i += team.size())
    scratch.logits[biases[i].token] += biases[i].bias;
  team.sync();
  if (!sampling.has_penalties()) return;

  count_uses(team, op, run, node, scratch.uses);
  for (int token = team.rank(); token < op.logits.cols; token += team.size()) {
    if (scratch.uses[token] == 0) continue;
    float logit = scratch.logits[token];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    const std::uint32_t in_output = scratch.uses[token] / 2;
    if (in_output > 0)
      logit -= sampling.frequency_penalty * static_cast<float>(in_output) + sampling.presence_penalty;
    scratch.logits[token] = logit;
  }
  team.sync();
}

// Bans EOS and stop tokens before min_length. They get -FLT_MAX, which still beats a masked token, so a
// grammar that has ended does end the request.
HOST_DEVICE void forbid_ending(auto& team, const SampleOp& op, int slot, float* logits) {
  const int stops = op.sequences.slots[slot].sampling.stop_count;
  const DeviceSpan<Token> ends = op.sequences.eos_tokens;
  for (int i = team.rank(); i < ends.size + stops; i += team.size()) {
    const Token token = i < ends.size ? ends[i] : op.sequences.stop_tokens[slot][i - ends.size];
    if (token >= 0 && token < op.logits.cols) logits[token] = -FLT_MAX;
  }
  team.sync();
}

HOST_DEVICE void apply_mask(auto& team, DeviceSpan<std::uint32_t> mask, int size, float* logits) {
  for (int token = team.rank(); token < size; token += team.size())
    logits[token] = (mask[token / 32] >> token % 32 & 1) != 0 ? logits[token] : -INFINITY;
  team.sync();
}

// The Gumbel-max over the tokens that one thread enters. A token's `gap` is its logit's distance below the
// best, after temperature.
struct GumbelRace {
  std::uint64_t key;
  float top_score = -INFINITY;
  std::uint64_t winner = 0;  // an argmax_key()

  HOST_DEVICE void enter(Token token, float gap) {
    const std::uint32_t word = random_word(key, token);
    if (gumbel_bound(word) - gap < top_score) return;
    const float score = gumbel(word) - gap;
    top_score = greater(top_score, score);
    winner = greater(winner, argmax_key(score, token));
  }
};

// Filters apply in the order of `transformers`: top-k, top-p on what is left, min-p. Without them the draw is
// one pass over the logits. A small top-k makes it two, and a large one with top-p adds about five.
HOST_DEVICE Token sample(auto& team, const float* logits, int size, Token best, const Sampling& sampling,
                         int position, SampleWorkspace& work) {
  if (!(sampling.temperature > 0)) return best;
  Ranking ranking{logits, size, logits[best], lesser(1 / sampling.temperature, 1e30F)};
  const int copied = copy_top_k_candidates(team, ranking, sampling.top_k, work);
  if (copied > 0) ranking = work.candidates.ranked_as(ranking, team.in_first_block() ? copied : 0);
  std::uint64_t limit = kLastKey;
  if (sampling.top_k > 0)
    limit = find_threshold(team.block(), ranking, limit, {sampling.top_k, 0}, work.histogram);
  if (sampling.top_p < 1)
    limit = find_threshold(team.block(), ranking, limit, {0, sampling.top_p}, work.histogram);
  const float max_gap = sampling.min_p > 0 ? -logf(sampling.min_p) : kMaxGap;

  GumbelRace race{noise_key(sampling.seed, position)};
  race.enter(best, 0);
  // Copied candidates are so few that the first block's threads, the lowest ranks, read them all.
  team.for_each(ranking.values, ranking.size, [&](float logit, int index) {
    const float gap = ranking.gap(logit);
    if (ranking.may_reach(logit, limit) && gap <= max_gap &&
        (limit == kLastKey || ranking.key(logit, index) <= limit))
      race.enter(ranking.token(index), gap);
  });
  return token_of(team.max(race.winner));
}

// SampleOp for one node. Besides SoloTeam's calls, `team` needs summarize(logits, size), the only pass of
// greedy decoding.
HOST_DEVICE SampledToken sample_at(auto& team, const SampleOp& op, int run, int node, SampleScratch scratch,
                                   SampleWorkspace& work) {
  const int slot = op.batch.runs[run].slot;
  const int row = op.batch.runs[run].first_logit + node;
  const Sampling sampling = op.sequences.slots[slot].sampling;
  const int position = op.sequences.slots[slot].length + op.trees[run].depth[node];
  const float* raw = op.logits.row<float>(row);
  const LogitSummary summary = team.summarize(raw, op.logits.cols);

  const float* logits = raw;
  Token token = summary.best;
  const bool is_early = position < sampling.min_length;
  if (sampling.bias_count > 0 || sampling.has_penalties() || is_early || sampling.is_masked) {
    adjust_logits(team, op, run, node, scratch);
    if (is_early) forbid_ending(team, op, slot, scratch.logits);
    if (sampling.is_masked) apply_mask(team, op.masks[row], op.logits.cols, scratch.logits);
    logits = scratch.logits;
    token = team.summarize(logits, op.logits.cols).best;
  }
  token = sample(team, logits, op.logits.cols, token, sampling, position, work);
  return {token, summary.logprob_of(raw[token])};
}

}  // namespace forerun
