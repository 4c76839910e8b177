#pragma once

// What planning knows of a neural drafter.
namespace forerun {

struct DraftProfile {
  int max_depth = 0;      // 0 for no neural drafter
  int scratch_cells = 0;  // that it needs from the root's on, however small the tree
  // Not 0 if it reads a request's tokens only when it drafts for it: so many, unless it is told to catch up.
  int reads = 0;
  int recomputes = 0;  // the last tokens of a prompt, which the prefix cache does not hold for it

  // For trees of a fixed size.
  int usual_depth = 0;
  float usual_expand_chance = 0;

  // The bytes that it reads, over those of the target's weights. Costs are guessed from them until they are
  // measured.
  double pass = 0;    // once in a round
  int pass_rows = 0;  // for each turn
  double level = 0;
  double keys = 0;  // for each token of context, at a level
};

// What it did in a round.
struct DraftWork {
  double seqs = 0;
  double levels = 0;
  double rows = 0;  // of all levels
};

}  // namespace forerun
