#pragma once

// What the scheduler and the cost model know about a neural drafter.
namespace forerun {

struct DraftProfile {
  int max_depth = 0;      // 0 if there is no neural drafter
  int scratch_cells = 0;  // KV cells that it needs after the cached ones, however small the tree
  // Non-zero for a drafter that reads a request's tokens only when it drafts for it: the most tokens that it
  // reads in a round, unless it is told to catch up.
  int reads = 0;
  int recomputes = 0;  // a prompt's last tokens, which are recomputed for it even on a prefix cache hit

  // Defaults for trees of a fixed size.
  int usual_depth = 0;
  float usual_expand_chance = 0;

  // Bytes read, as a fraction of the target's weights. The cost model starts from these until it has
  // measurements.
  double pass = 0;    // once per round
  int pass_rows = 0;  // rows per sequence in that pass
  double level = 0;   // per tree level
  double keys = 0;    // KV per token of context, per level
};

// The work that the neural drafter did in a round.
struct DraftWork {
  double seqs = 0;
  double levels = 0;
  double rows = 0;  // of all levels
};

}  // namespace forerun
