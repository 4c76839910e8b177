#pragma once

#include <cmath>

#include "ops/row_math.h"
#include "ops/speculate/sample.h"

// Turns a drafter's logits into its top-k draft tokens for each row, with their probabilities.
namespace forerun {

constexpr int kMaxDraftTopK = 10;

// A token less likely than 1 / kRarestDraft is not worth verifying. That bounds the number of tokens to sort.
constexpr int kRarestDraft = 256;

constexpr float kMaxDraftNoise = 2;  // keeps the weights finite at any temperature

struct DraftToken {
  Token token;
  float chance;  // 0 for no draft
};

struct DraftTopKOp {
  Sequences sequences;
  Batch batch;
  Matrix logits;
  DeviceSpan<Token> tokens;        // the target's id for each column
  DeviceTable<DraftToken> drafts;  // by row, best first
  int ahead = 2;                   // a row at position p predicts the token at p + ahead

  // The remaining fields are optional.
  DeviceSpan<int> logit_rows;  // for each row; -1 if it has no logits
  Matrix biases;               // by row: a Markov bias, to which the logits are added in place
  int candidates = 0;          // with biases: only the top this many of the unbiased logits stay
  Matrix confidences;          // by row: a logit whose sigmoid scales all the row's probabilities

  HOST_DEVICE int logit_row(int row) const { return logit_rows.data != nullptr ? logit_rows[row] : row; }
  HOST_DEVICE float confidence(int row) const {
    return confidences.data != nullptr ? sigmoid(confidences.row<float>(row)[0]) : 1;
  }
};

// What a team shares while it works on one row.
struct DraftList {
  static constexpr int kCapacity = kRarestDraft + 8;  // rounding may admit a few more
  // The order of the entries is not deterministic, so they are summed in double, which all but hides that.
  struct Entry {
    std::uint64_t order;
    double probability;
    double odds;  // the unnormalised weight with Gumbel noise
    Token token;
  };
  std::uint32_t size;
  int column[kCapacity];
  Entry entries[kCapacity];
  Histogram histogram;
};

// Returns the row's logits plus its bias. A thread may read only its own part until the next sync().
HOST_DEVICE const float* add_bias(auto& team, const DraftTopKOp& op, int row, Histogram& shared) {
  const float* logits = op.logits.row<float>(op.logit_row(row));
  if (op.biases.data == nullptr) return logits;
  const int size = op.logits.cols;
  float* sums = op.biases.row<float>(row);
  team.add_to(sums, logits, size);
  if (op.candidates > 0) {
    const Ranking ranking{logits, size, team.summarize(logits, size).top, 1};
    const std::uint64_t limit = find_threshold(team.block(), ranking, kLastKey, {op.candidates, 0}, shared);
    team.for_each(logits, size, [&](float logit, int column) {
      if (!ranking.may_reach(logit, limit) || ranking.key(logit, column) > limit) sums[column] = -INFINITY;
    });
  }
  return sums;
}

// Ranks the listed tokens. When the request samples, they get the Gumbel noise that the target will add, so
// the best draft is the token that the target would sample if it agreed with the drafter. Unlisted tokens
// keep their share of the probability.
HOST_DEVICE void rank_drafts(auto& team, const DraftTopKOp& op, int row, const Sampling& sampling,
                             const float* logits, LogitSummary summary, DraftList& list) {
  const Row info = op.batch.rows[row];
  const DeviceSpan<DraftToken> drafts = op.drafts[row];
  const float confidence = op.confidence(row);
  const int size = lesser<int>(static_cast<int>(list.size), DraftList::kCapacity);
  const std::uint64_t key = noise_key(sampling.seed, info.position + op.ahead);
  const float noise = lesser(sampling.temperature, kMaxDraftNoise);
  for (int i = team.rank(); i < size; i += team.size()) {
    const int column = list.column[i];
    const Token token = op.tokens[column];
    const float below = logits[column] - summary.top;
    const float weight = below + (noise > 0 ? noise * gumbel(random_word(key, token)) : 0);
    list.entries[i] = {argmax_key(weight, column), expf(below - summary.log_sum), expf(weight), token};
  }
  team.sync();
  for (int i = team.rank(); i < size; i += team.size()) {
    const DraftList::Entry own = list.entries[i];
    int rank = 0;
    double listed = 0;
    double odds = 0;
    for (int j = 0; j < size; ++j) {
      rank += list.entries[j].order > own.order ? 1 : 0;
      listed += list.entries[j].probability;
      odds += list.entries[j].odds;
    }
    const float chance = static_cast<float>(listed * own.odds) / static_cast<float>(odds);
    if (rank < drafts.size) drafts[rank] = {own.token, lesser(chance, 1.0F) * confidence};
  }
}

// DraftTopKOp for one row. own.size must be 0, and that write must be visible to the whole team.
HOST_DEVICE void draft_top_k_at(auto& team, const DraftTopKOp& op, int row, DraftList& own) {
  const Row info = op.batch.rows[row];
  if (info.run < 0) return;
  const Sampling sampling = op.sequences.slots[op.batch.runs[info.run].slot].sampling;
  for (int i = team.rank(); i < op.drafts.width; i += team.size()) op.drafts[row][i] = {0, 0};
  if (op.logit_row(row) < 0) return;
  const float* logits = add_bias(team, op, row, own.histogram);
  const LogitSummary summary = team.summarize(logits, op.logits.cols);
  const float top = summary.top;
  const float floor = lesser(top + summary.log_sum - logf(kRarestDraft), top);
  DraftList& list = team.of_first_block(own);
  team.for_each(logits, op.logits.cols, [&](float logit, int column) {
    if (!(logit >= floor)) return;
    if (const std::uint32_t place = team.add(&list.size, 1U); place < DraftList::kCapacity)
      list.column[place] = column;
  });
  team.sync();
  if (team.in_first_block()) rank_drafts(team.block(), op, row, sampling, logits, summary, own);
}

}  // namespace forerun
