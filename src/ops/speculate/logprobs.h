#pragma once

#include "ops/speculate/sample.h"

// The log-probabilities that SampleOp does not give: those of a prompt's tokens, and of the top tokens.
namespace forerun {

constexpr int kMaxAlternatives = 20;

// The log-probabilities from one row of logits.
struct Score {
  float logprob;                                // for a row of a prompt: of the next token
  SampledToken alternatives[kMaxAlternatives];  // likeliest first, ties by id
};

// Must run after AcceptTokensOp.
struct LogprobsOp {
  Sequences sequences;
  Batch batch;
  DeviceSpan<Outcome> outcomes;
  Matrix logits;
  DeviceSpan<Score> scores;  // by row of logits; filled only for scored prompt rows and accepted nodes

  HOST_DEVICE bool is_wanted(int index) const {
    if (batch.logit_rows[index] < 0) return false;
    const Row row = batch.rows[batch.logit_rows[index]];
    const SequenceRows run = batch.runs[row.run];
    if (index < run.first_logit) return true;
    const int depth = run.is_prefill ? 0 : row.position - run.cached;
    return sequences.slots[run.slot].sampling.alternatives > 0 && depth < outcomes[row.run].count &&
           outcomes[row.run].path[depth] == index - run.first_logit;
  }
};

// LogprobsOp for one row. Each thread lists the best tokens of its part, and the team merges the lists.
HOST_DEVICE void logprobs_at(auto& team, const LogprobsOp& op, int index) {
  if (!op.is_wanted(index)) return;
  const Row row = op.batch.rows[op.batch.logit_rows[index]];
  const SequenceRows run = op.batch.runs[row.run];
  const float* logits = op.logits.row<float>(index);
  const LogitSummary summary = team.summarize(logits, op.logits.cols);
  Score& score = op.scores[index];
  if (team.rank() == 0 && index < run.first_logit)
    score.logprob = summary.logprob_of(logits[op.sequences.tokens[run.slot][row.position + 1]]);

  const int count = op.sequences.slots[run.slot].sampling.alternatives;
  if (count == 0) return;
  std::uint64_t best[kMaxAlternatives] = {};
  team.for_each(logits, op.logits.cols, [&](float logit, int token) {
    const std::uint64_t own = argmax_key(logit, token);
    int place = count - 1;
    if (own < best[place]) return;
    for (; place > 0 && best[place - 1] < own; --place) best[place] = best[place - 1];
    best[place] = own;
  });
  for (int i = 0, next = 0; i < count; ++i) {
    const std::uint64_t winner = team.max(best[next]);
    if (winner == best[next]) ++next;
    if (team.rank() == 0) score.alternatives[i] = {token_of(winner), summary.logprob_of(value_of(winner))};
  }
}

}  // namespace forerun
