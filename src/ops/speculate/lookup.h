#pragma once

#include "ops/speculate/ngram_index.h"
#include "state/batch.h"

// Prompt lookup (n-gram) drafting: drafts what followed earlier occurrences of the text's suffix.
namespace forerun {

constexpr int kMaxMatches = 8;

constexpr float kMinLookupChance = 0.1F;  // less likely nodes are left out

struct LookupOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<DraftControl> control;
};

// What a team shares while it works on one sequence.
struct Matches {
  int count;
  int length[kMaxMatches];  // longest first, then those in the prediction, then latest first
  Token following[kMaxMatches][kMaxNodes];
  int node[kMaxMatches];  // how far down the tree each match has been followed
  float chance[kMaxMatches];
  DraftConfidence confidence[kMaxMatches];
  DraftTree tree;
};

// The probability that a match of `length` tokens extends by one more.
HOST_DEVICE inline float chance_to_continue(int length) {
  return static_cast<float>(length) / (static_cast<float>(length) + 2.2F) * (length == 1 ? 0.6F : 1.0F);
}

// The best matches that one thread has seen, best first. A key has the match's length in its upper half, and
// its end, perhaps with kInPrediction, in the lower.
struct BestMatches {
  std::uint64_t keys[kMaxMatches] = {};

  // Considers the match of the text's suffix with `source` that ends at `end`, if it has `least` tokens.
  HOST_DEVICE void consider(DeviceSpan<Token> text, DeviceSpan<Token> source, int end, std::uint32_t mark,
                            int least) {
    const int most = lesser(kMaxMatchLength, lesser(end + 1, text.size));
    const auto key_of = [&](int length) {
      return static_cast<std::uint64_t>(length) << 32 | mark | static_cast<std::uint32_t>(end);
    };
    if (key_of(most) < keys[kMaxMatches - 1]) return;
    int length = 0;
    while (length < most && source[end - length] == text[text.size - 1 - length]) ++length;
    std::uint64_t key = length >= least ? key_of(length) : 0;
    for (std::uint64_t& kept : keys) {
      const std::uint64_t worse = key == kept ? 0 : lesser(key, kept);
      kept = greater(key, kept);
      key = worse;
    }
  }

  HOST_DEVICE std::uint64_t best_below(std::uint64_t limit) const {
    std::uint64_t best = 0;
    for (const std::uint64_t key : keys) best = key < limit ? greater(best, key) : best;
    return best;
  }
};

HOST_DEVICE void find_matches(auto& team, const Sequences& sequences, int slot, Matches& matches) {
  const DeviceSpan<Token> text = sequences.tokens[slot].first(sequences.slots[slot].length);
  const DeviceSpan<Token> prediction = sequences.predictions[slot].first(sequences.slots[slot].predicted);
  const Token last = text[text.size - 1];
  BestMatches own;
  const auto scan_window = [&](DeviceSpan<Token> source, std::uint32_t mark) {
    for (int end = source.size - 2 - team.rank(); end >= window_start(source.size); end -= team.size()) {
      if (source[end] == last) own.consider(text, source, end, mark, 1);
    }
  };
  scan_window(prediction, kInPrediction);
  scan_window(text, 0);
  if (window_start(greater(text.size, prediction.size)) > 0) {
    update_ngram_index(team, sequences, slot);
    const auto consider_entry = [&](int length, std::uint32_t entry) {
      const std::uint32_t mark = entry & kInPrediction;
      if (entry != 0)
        own.consider(text, mark != 0 ? prediction : text, static_cast<int>(entry - mark) - 1, mark, length);
    };
    if (team.rank() == 0) for_each_ngram(sequences.ngrams[slot], text, text.size - 1, consider_entry);
  }

  std::uint64_t previous = ~std::uint64_t{0};
  int count = 0;
  for (; count < kMaxMatches; ++count) {
    previous = team.max(own.best_below(previous));
    if (previous == 0) break;
    const DeviceSpan<Token> source = (previous & kInPrediction) != 0 ? prediction : text;
    const int end = static_cast<int>(previous & (kInPrediction - 1));
    if (team.rank() == 0) matches.length[count] = static_cast<int>(previous >> 32);
    // A continuation that reaches the end of its source repeats itself.
    for (int i = team.rank(); i < kMaxNodes; i += team.size())
      matches.following[count][i] = source[end + 1 + i % (source.size - 1 - end)];
  }
  if (team.rank() == 0) matches.count = count;
  team.sync();
}

// Estimates, for each match that has reached `node`, the probability that its next token is accepted. The
// matches vote, a longer one with more weight.
HOST_DEVICE inline void score_matches(Matches& matches, int node, const DraftControl& control, Token banned) {
  const int depth = matches.tree.depth[node];
  for (int i = 0; i < matches.count; ++i) {
    if (matches.node[i] != node) continue;
    float votes = 0;
    float all_votes = 0;
    for (int j = 0; j < matches.count; ++j) {
      if (matches.node[j] != node) continue;
      const auto length = static_cast<float>(matches.length[j]);
      all_votes += length * length * length;
      if (matches.following[j][depth] == matches.following[i][depth]) votes += length * length * length;
    }
    const float claimed = chance_to_continue(matches.length[i] + depth) * votes / all_votes;
    const float above = matches.tree.score[node];
    matches.confidence[i] = {DraftConfidence::of(claimed), 0};
    // The cut-off uses the uncalibrated probability, so that drafts which have been failing are still
    // observed, and their calibration can recover.
    const bool stays = depth < matches.tree.max_depth && above * claimed >= kMinLookupChance &&
                       matches.following[i][depth] != banned;
    matches.chance[i] = stays ? above * control.chance(claimed, matches.confidence[i]) : 0;
  }
}

// Grows the tree greedily, always by the likeliest next token of any match.
HOST_DEVICE inline void grow_from_matches(Matches& matches, const DraftControl& control, Token banned) {
  DraftTree& tree = matches.tree;
  for (int i = 0; i < matches.count; ++i) matches.node[i] = 0;
  while (matches.count > 0 && tree.size < tree.max_size) {
    score_matches(matches, tree.size - 1, control, banned);
    int best = 0;
    for (int i = 1; i < matches.count; ++i) {
      if (matches.chance[i] > matches.chance[best]) best = i;
    }
    if (matches.chance[best] <= 0) return;
    const int parent = matches.node[best];
    const int depth = tree.depth[parent];
    const int child = tree.add_child(parent, matches.following[best][depth], matches.chance[best],
                                     matches.confidence[best]);
    for (int i = 0; i < matches.count; ++i) {
      if (matches.node[i] == parent && matches.following[i][depth] == tree.token[child])
        matches.node[i] = child;
    }
  }
}

HOST_DEVICE void look_up(auto& team, const LookupOp& op, int seq, Matches& matches) {
  if (!op.trees[seq].can_grow(0)) return;
  find_matches(team, op.sequences, op.seqs[seq].slot, matches);
  if (team.rank() != 0) return;
  const DraftTree& initial = op.trees[seq];
  matches.tree.reset(initial.token[0], initial.max_size, initial.max_depth);
  grow_from_matches(matches, op.control[0], op.sequences.placeholder);
  if (matches.tree.size > 1) op.trees[seq] = matches.tree;
}

}  // namespace forerun
