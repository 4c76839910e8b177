#pragma once

#include "base/random.h"
#include "state/batch.h"

namespace forerun {

// For tests and benchmarks: fills a tree with a random shape, whose right drafts come from a script of the
// tokens that the request is known to produce. One item is a sequence.
struct ScriptedDraftOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceTable<Token> scripts;  // by slot and position; -1 where the token is unknown
  int vocabulary;
  float acceptance;  // the chance that the right path goes one node deeper
  std::uint64_t seed;

  int items() const { return seqs.size; }

  HOST_DEVICE void operator()(int i) const {
    DraftTree& tree = trees[i];
    if (!tree.can_grow(0)) return;
    const int length = sequences.slots[seqs[i].slot].length;
    const DeviceSpan<Token> script = scripts[seqs[i].slot];
    const std::uint64_t key = random_bits(seed, length);
    int draws = 0;

    int right_left = 0;
    while (right_left < lesser(tree.max_size - 1, tree.max_depth) && script[length + right_left] >= 0 &&
           random_fraction(key, draws++) < acceptance) {
      ++right_left;
    }
    // Right and wrong nodes interleave. A wrong one usually extends the last wrong one, for deep branches.
    for (int right_tip = 0, wrong_tip = 0; tree.size < tree.max_size;) {
      if (static_cast<int>(random_word(key, draws++) % (tree.max_size - tree.size)) < right_left) {
        right_tip = tree.add_child(right_tip, script[length + tree.depth[right_tip]], acceptance);
        --right_left;
        continue;
      }
      int parent = random_fraction(key, draws++) < 0.85F ? wrong_tip : random_word(key, draws++) % tree.size;
      if (!tree.can_grow(parent)) parent = 0;
      const Token right = greater(script[length + tree.depth[parent]], 0);
      const Token wrong = (right + 1 + random_word(key, draws++) % greater(vocabulary - 1, 1)) % vocabulary;
      wrong_tip = tree.add_child(parent, wrong, 0);
    }
  }
};

}  // namespace forerun
