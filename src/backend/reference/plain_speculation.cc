#include "backend/reference/plain_speculation.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

namespace forerun::reference {
namespace {

std::vector<Token> text_of(const Sequences& sequences, int slot) {
  const Token* tokens = sequences.tokens[slot].data;
  return {tokens, tokens + sequences.slots[slot].length};
}

void penalise(const Sequence& sequence, const std::vector<Token>& text, std::vector<float>& logits) {
  const Sampling& sampling = sequence.sampling;
  std::vector<int> anywhere(logits.size());
  std::vector<int> in_output(logits.size());
  for (int i = 0; i < std::ssize(text); ++i) {
    ++anywhere[text[i]];
    if (i >= sequence.prompt_length) ++in_output[text[i]];
  }
  for (std::size_t token = 0; token < logits.size(); ++token) {
    float& logit = logits[token];
    if (anywhere[token] > 0)
      logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    if (in_output[token] > 0)
      logit -= sampling.frequency_penalty * static_cast<float>(in_output[token]) + sampling.presence_penalty;
  }
}

std::vector<Token> best_first(const std::vector<float>& logits) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](Token token) { return std::pair(-logits[token], token); });
  return order;
}

double log_total(const std::vector<float>& logits) {
  const double best = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - best);
  return best + std::log(total);
}

Token choose(const std::vector<float>& logits, const Sampling& sampling, int position) {
  std::vector<Token> order = best_first(logits);
  if (sampling.temperature == 0) return order[0];

  const auto scaled = [&](Token token) {
    return (double{logits[token]} - logits[order[0]]) / sampling.temperature;
  };
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(order)) order.resize(sampling.top_k);
  double total = 0;
  for (const Token token : order) total += std::exp(scaled(token));

  Token winner = order[0];
  double top_score = -INFINITY;
  double before = 0;
  for (const Token token : order) {
    const bool outside_nucleus = sampling.top_p < 1 && before >= total * sampling.top_p;
    if (outside_nucleus || std::exp(scaled(token)) < sampling.min_p) break;
    before += std::exp(scaled(token));
    const double score = scaled(token) + gumbel(random_word(noise_key(sampling.seed, position), token));
    if (score > top_score) {
      top_score = score;
      winner = token;
    }
  }
  return winner;
}

SampledToken sample_at(const SampleOp& op, int run, int node) {
  const int slot = op.batch.runs[run].slot;
  const Sequence& sequence = op.sequences.slots[slot];
  std::vector<Token> text = text_of(op.sequences, slot);
  for (int above = node; above > 0; above = op.trees[run].parent[above])
    text.insert(text.begin() + sequence.length, op.trees[run].token[above]);

  const int row = op.batch.runs[run].first_logit + node;
  const float* raw = op.logits.row<float>(row);
  std::vector<float> logits(raw, raw + op.logits.cols);
  const double total = log_total(logits);

  for (int i = 0; i < sequence.sampling.bias_count; ++i) {
    const TokenBias bias = op.sequences.biases[slot][i];
    logits[bias.token] += bias.bias;
  }
  penalise(sequence, text, logits);
  const std::span ends(op.sequences.eos_tokens.data, op.sequences.eos_tokens.size);
  const std::span stop_tokens(op.sequences.stop_tokens[slot].data, sequence.sampling.stop_count);
  for (Token token = 0; token < op.logits.cols; ++token) {
    const bool stops = std::ranges::count(ends, token) > 0 || std::ranges::count(stop_tokens, token) > 0;
    if (stops && std::ssize(text) < sequence.sampling.min_length) logits[token] = -FLT_MAX;
    if (sequence.sampling.is_masked && (op.masks[row][token / 32] & 1U << token % 32) == 0)
      logits[token] = -INFINITY;
  }
  const Token token = choose(logits, sequence.sampling, static_cast<int>(text.size()));
  return {token, static_cast<float>(raw[token] - total)};
}

std::vector<float> biased_logits(const DraftTopKOp& op, int row) {
  const float* base = op.logits.row<float>(op.logit_row(row));
  std::vector<float> logits(base, base + op.logits.cols);
  if (op.biases.data == nullptr) return logits;
  for (int rank = 0; const int column : best_first(logits)) {
    const bool stays = op.candidates == 0 || rank++ < op.candidates;
    logits[column] = stays ? base[column] + op.biases.row<float>(row)[column] : -INFINITY;
  }
  return logits;
}

}  // namespace

void run(const LookupOp& op) {
  for (int seq = 0; seq < op.seqs.size; ++seq) {
    if (!op.trees[seq].can_grow(0)) continue;
    const int slot = op.seqs[seq].slot;
    const Token* predicted = op.sequences.predictions[slot].data;
    const std::vector<Token> sources[] = {text_of(op.sequences, slot),
                                          {predicted, predicted + op.sequences.slots[slot].predicted}};
    const std::vector<Token>& text = sources[0];
    std::vector<std::tuple<int, int, int>> found;         // length, source and end
    std::map<int, std::tuple<int, int, int>> latest_old;  // before the window, by the n-gram's length
    for (const int which : {0, 1}) {
      const std::vector<Token>& source = sources[which];
      for (int end = 0; end + 1 < std::ssize(source); ++end) {
        const auto differs =
            std::mismatch(source.rend() - end - 1, source.rend(), text.rbegin(), text.rend()).second;
        const int length = std::min(static_cast<int>(differs - text.rbegin()), kMaxMatchLength);
        const bool is_old = end < window_start(static_cast<int>(source.size()));
        if (length > 0 && !is_old) found.emplace_back(length, which, end);
        for (int n = 1; is_old && n <= length; ++n) {
          if (is_indexed_length(n)) latest_old[n] = {length, which, end};
        }
      }
    }
    for (const auto& [n, match] : latest_old) found.push_back(match);
    std::sort(found.begin(), found.end(), std::greater());
    found.erase(std::unique(found.begin(), found.end()), found.end());

    Matches matches{.count = std::min(static_cast<int>(found.size()), kMaxMatches), .tree = op.trees[seq]};
    for (int i = 0; i < matches.count; ++i) {
      const auto [length, which, end] = found[i];
      matches.length[i] = length;
      std::vector<Token> copied = sources[which];
      for (int j = 0; j < kMaxNodes; ++j) {
        matches.following[i][j] = copied[end + 1 + j];
        copied.push_back(matches.following[i][j]);
      }
    }
    grow_from_matches(matches, op.control[0], op.sequences.placeholder);
    op.trees[seq] = matches.tree;
  }
}

void run(const DraftTopKOp& op) {
  for (int row = 0; row < op.batch.rows.size; ++row) {
    const Row info = op.batch.rows[row];
    if (info.run < 0) continue;
    const Sampling& sampling = op.sequences.slots[op.batch.runs[info.run].slot].sampling;
    std::fill_n(op.drafts[row].data, op.drafts.width, DraftToken{});
    if (op.logit_row(row) < 0) continue;
    const std::vector<float> logits = biased_logits(op, row);
    const double top = std::ranges::max(logits);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - top);

    std::vector<std::pair<double, Token>> likely;  // weights negated, so that sorting puts the best first
    double listed = 0;
    double noisy_total = 0;
    for (int column = 0; column < op.logits.cols; ++column) {
      const double chance = std::exp(logits[column] - top) / total;
      if (chance * kRarestDraft < 1 && logits[column] != top) continue;
      const float noise =
          gumbel(random_word(noise_key(sampling.seed, info.position + op.ahead), op.tokens[column]));
      likely.emplace_back(-chance * std::exp(std::min(sampling.temperature, kMaxDraftNoise) * noise),
                          op.tokens[column]);
      listed += chance;
      noisy_total += likely.back().first;
    }
    std::ranges::sort(likely);
    likely.resize(op.drafts.width);
    for (int i = 0; i < op.drafts.width; ++i) {
      op.drafts[row][i] = {likely[i].second,
                           static_cast<float>(listed * likely[i].first / noisy_total) * op.confidence(row)};
    }
  }
}

void run(const TrimTreesOp& op) {
  std::vector<std::pair<int, int>> nodes;  // the negated score bucket, and the sequence
  for (int seq = 0; seq < op.seqs.size; ++seq) {
    for (int node = 1; node < op.trees[seq].size && !op.seqs[seq].is_static; ++node)
      nodes.emplace_back(-score_bucket(op.trees[seq].score[node]), seq);
  }
  std::ranges::sort(nodes);
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (i < op.control[0].draft_rows && -nodes[i].first >= score_bucket(op.control[0].least_score)) continue;
    --op.trees[nodes[i].second].size;
    ++op.trees[nodes[i].second].trimmed;
  }
}

void run(const SampleOp& op) {
  for (int run = 0; run < op.batch.runs.size; ++run) {
    for (int node = 0; node < op.batch.runs[run].logit_count; ++node)
      op.samples[op.batch.runs[run].first_logit + node] = sample_at(op, run, node);
  }
}

void run(const LogprobsOp& op) {
  for (int i = 0; i < op.batch.runs.size; ++i) {
    const SequenceRows run = op.batch.runs[i];
    for (int node = -run.scored; node < run.logit_count; ++node) {
      const float* raw = op.logits.row<float>(run.first_logit + node);
      const std::vector<float> logits(raw, raw + op.logits.cols);
      const double total = log_total(logits);
      const std::vector<Token> order = best_first(logits);
      Score& score = op.scores[run.first_logit + node];
      if (node < 0)
        score.logprob = static_cast<float>(
            raw[op.sequences.tokens[run.slot][run.cached + run.scored + node + 1]] - total);
      for (int rank = 0; rank < op.sequences.slots[run.slot].sampling.alternatives; ++rank)
        score.alternatives[rank] = {order[rank], static_cast<float>(raw[order[rank]] - total)};
    }
  }
}

}  // namespace forerun::reference
