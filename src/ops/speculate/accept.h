#pragma once

#include "state/batch.h"

namespace forerun {

// Verification: follows the target's sampled tokens down the tree, and commits them one at a time until a
// mismatch or a stop. One item is a sequence.
struct AcceptTokensOp {
  Sequences sequences;
  DeviceSpan<SequenceRows> runs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<SampledToken> samples;
  DeviceSpan<Outcome> outcomes;

  int items() const { return runs.size; }

  HOST_DEVICE void operator()(int i) const {
    const SequenceRows run = runs[i];
    Outcome& outcome = outcomes[i];
    outcome.count = 0;
    outcome.cached = run.cached;
    outcome.first_logit = run.first_logit;
    outcome.drafts = run.logit_count > 0 ? count_drafts(trees[i], samples[run.first_logit].token,
                                                        sequences.slots[run.slot].sampling.temperature > 0)
                                         : DraftCounts{};
    outcome.finish = Finish::kNone;
    if (run.rows == 0) return;

    Sequence sequence = sequences.slots[run.slot];
    const DeviceSpan<Token> ends = sequence.sampling.ignore_eos ? DeviceSpan<Token>{} : sequences.eos_tokens;
    int count = 0;
    // The tree of a prompt's last chunk is only a root, so the walk ends after one token.
    for (int node = run.logit_count > 0 ? 0 : -1; node >= 0 && sequence.finish == Finish::kNone; ++count) {
      const SampledToken sampled = samples[run.first_logit + node];
      outcome.path[count] = static_cast<std::int8_t>(node);
      outcome.samples[count] = sampled;
      sequences.tokens[run.slot][sequence.length++] = sampled.token;
      sequence.finish = finish_after(sampled.token, ends, sequence.length, sequence.max_length);
      node = trees[i].find_child(node, sampled.token);
    }
    sequence.cached += run.is_prefill ? run.rows : count;
    sequences.slots[run.slot] = sequence;
    outcome.count = count;
    outcome.finish = sequence.finish;
  }

  HOST_DEVICE static DraftCounts count_drafts(const DraftTree& tree, Token picked, bool is_sampled) {
    const int size = tree.size;
    const int all = size + tree.trimmed;
    DraftCounts counts{static_cast<std::int8_t>(size - 1), static_cast<std::int8_t>(all - 1)};
    for (int node = 1; node < all; ++node) {
      counts.proposed_depth = greater(counts.proposed_depth, tree.depth[node]);
      if (node < size) counts.verified_depth = counts.proposed_depth;
      if (tree.depth[node] != 1 || tree.confidence[node].neural == 0) continue;
      counts.first =
          greater(counts.first, tree.token[node] == picked ? FirstDraft::kRight : FirstDraft::kWrong);
      counts.claimed = static_cast<std::uint8_t>(lesser(counts.claimed + tree.confidence[node].neural, 255));
    }
    // Drafters overestimate their chance of predicting a sampled token by about a third.
    if (is_sampled) counts.claimed = static_cast<std::uint8_t>(counts.claimed * 3 / 4);
    return counts;
  }
};

}  // namespace forerun
