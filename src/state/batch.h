#pragma once

#include <cstdint>

#include "base/views.h"
#include "state/draft_tree.h"
#include "state/sequences.h"

namespace forerun {

// The host's word on one sequence in one round: a chunk of its prompt, or a tree.
struct SequencePlan {
  int slot = -1;        // -1 pads a graph's batch
  int prompt_rows = 0;  // 0 for a tree
  int max_nodes = 1;
  bool neural = false;     // the neural drafter works on it
  bool is_static = false;  // its tree has the request's shape, and is never trimmed
  float trust = 1;         // the neural drafter's guesses come true so much more often here than elsewhere
  bool scores = false;     // the log-probabilities of the prompt's tokens are wanted
};

struct BlockGrant {
  int slot;
  int index;  // in the slot's block table
  int block;
};

// The rows of one turn. A sequence that finished in the round before has none.
struct SequenceRows {
  int slot;
  int cached;  // before this round
  int rows;
  int logit_count;  // its last rows get a pick: all of a tree, one at the end of a prompt, else none
  int first_row;
  int first_logit;
  bool is_prompt;
  int scored;  // so many rows before those also get logits, which lie before first_logit
};

struct Row {
  Token token;
  int position;
  int cell;
  int run;         // -1 pads a graph's rows: nothing is stored for them, and what they compute means nothing
  int extra_keys;  // a sliding window reaches so much further back

  HOST_DEVICE int window_end() const { return position - extra_keys; }
};

// A prompt's recurrent state after `length` tokens goes into a snapshot.
struct SnapshotPoint {
  int length = 0;  // a whole number of blocks, 0 for no mark
  int snapshot = 0;
};
constexpr int kMaxSnapshotPoints = 8;

// For recurrent layers, how the rows of trees hang together. Row i is entry first + i, and a drafter's
// earlier levels have those before.
struct Ancestry {
  DeviceSpan<int> parents;  // by entry; -1 for a token that follows the slot's state
  int first = 0;
  bool is_drafters = false;  // then not even a root is sure
};

// What one forward pass works on. The spans' sizes are the host's, the contents the device's.
struct Batch {
  DeviceSpan<SequenceRows> runs;
  DeviceSpan<Row> rows;
  DeviceTable<int> near_cells;  // [row][j]: the key at position - kNearKeys + 1 + j; -1 before the start
  DeviceSpan<int> logit_rows;   // the row behind each row of logits; -1 for padding
  DeviceTable<int> blocks;      // by slot
  bool is_split = false;        // other ranks have the round's other rows, whose keys must be stored too
  Ancestry ancestry;
};

// Lays out a row whose keys all lie at the indices of their positions.
HOST_DEVICE inline void lay_out_in_line(const Batch& batch, int row, int run, int slot, int position,
                                        Token token) {
  const DeviceSpan<int> blocks = batch.blocks[slot];
  batch.rows[row] = {token, position, cell_of(blocks, position), run};
  for (int j = 0, index = position - kNearKeys + 1; j < kNearKeys; ++j, ++index)
    batch.near_cells[row][j] = index >= 0 ? cell_of(blocks, index) : -1;
}

// For one node of a tree, or one row of a prompt.
template <class ParentOf>
HOST_DEVICE void list_near_cells(const Batch& batch, const SequenceRows& run, int node, ParentOf parent_of) {
  const DeviceSpan<int> blocks = batch.blocks[run.slot];
  int cells[kNearKeys];
  int above = node;  // counts from the run's first index, and turns negative in what was cached before
  for (int j = kNearKeys - 1; j >= 0; --j) {
    cells[j] = run.cached + above >= 0 ? cell_of(blocks, run.cached + above) : -1;
    above = run.is_prompt || above <= 0 ? above - 1 : parent_of(above);
  }
  for (int j = 0; j < kNearKeys; ++j) batch.near_cells[run.first_row + node][j] = cells[j];
}

// The rows that are in use, which only the device knows.
struct BatchTotals {
  int rows;
  int logits;
};

// The last run for which first(run) <= wanted. `first` must not fall from run to run.
template <class First>
HOST_DEVICE int find_run(int runs, int wanted, First first) {
  int low = 0;
  for (int high = runs - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (first(middle) <= wanted) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// The target's token after one row.
struct SampledToken {
  Token token;
  float logprob;
};

// Whether the neural drafter guessed the token after the root, with or without a row for it.
enum class FirstDraft : std::int8_t { kNone, kWrong, kRight };

struct DraftCounts {
  std::int8_t verified;
  std::int8_t proposed;  // with those that got no row
  std::int8_t verified_depth;
  std::int8_t proposed_depth;
  FirstDraft first;
  std::uint8_t claimed;  // the chance, in 255ths, that the neural drafter gave to `first` being right
};

// What one turn gave. All tokens but the last were drafted.
struct Outcome {
  int count;
  DraftCounts drafts;
  Finish finish;
  int cached;  // these two as in its run
  int first_logit;
  std::int8_t path[kMaxNodes];  // the node at which each token was picked
  SampledToken samples[kMaxNodes];
};

// Calls move(node, depth) for each node of an accepted path whose KV is not yet at the index of its position.
// Ascending order matters: the path {0, 2, 3} must read index 2 before it overwrites it.
template <class Index, class Move>
HOST_DEVICE void for_each_move(const Index* path, int count, Move move) {
  for (int depth = 1; depth < count; ++depth) {
    if (path[depth] != depth) move(path[depth], depth);
  }
}

}  // namespace forerun
