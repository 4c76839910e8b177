#pragma once

#include <cstdint>

#include "base/views.h"
#include "state/draft_tree.h"
#include "state/sequences.h"

namespace forerun {

// The scheduler's plan for one sequence in one round: a prefill chunk, or a draft tree to verify.
struct SequencePlan {
  int slot = -1;         // -1 pads a graph's batch
  int prefill_rows = 0;  // rows of the prefill chunk; 0 when decoding
  int max_nodes = 1;
  bool neural = false;     // the neural drafter drafts for this sequence
  bool is_static = false;  // the tree has the request's fixed shape, and is never trimmed
  float trust = 1;         // this request's calibration factor on the neural drafter's probabilities
  bool scores = false;     // the request wants prompt log-probabilities
  int rows_ahead = 0;      // of the request's earlier chunks that are still in the pipeline
};

// A KV block that the scheduler has allocated to a slot.
struct BlockGrant {
  int slot;
  int index;  // in the slot's block table
  int block;
};

// A *run*: the consecutive rows of one sequence in a batch. A sequence that finished in the previous round
// has 0 rows.
struct SequenceRows {
  int slot;
  int cached;  // tokens in the KV cache before this round
  int rows;
  int logit_count;  // the last rows, which are sampled: a whole tree, 1 at the end of a prompt, else 0
  int first_row;
  int first_logit;
  bool is_prefill;
  int scored;  // earlier rows that get logits for prompt log-probabilities, stored before first_logit
};

// Consecutive positions of a prefill chunk that belong to one tile of an image.
struct ImageRun {
  int slot;
  int position;
  int count;
  int first_source;  // its first entry in ImageRows::sources
};

// One token of a batch.
struct Row {
  Token token;
  int position;
  int cell;        // where its KV is stored: block * kBlockTokens + offset, vLLM's slot mapping
  int run;         // index in Batch::runs, or -1 for a padding row, which stores no KV and computes garbage
  int extra_keys;  // extends the row's sliding window back by this many keys

  HOST_DEVICE static Row padding() { return {0, 0, -1, -1}; }
  HOST_DEVICE int window_end() const { return position - extra_keys; }
};

// Asks for a snapshot of the recurrent state after `length` tokens of a prompt, for the prefix cache.
struct SnapshotPoint {
  int length = 0;  // a multiple of kBlockTokens; 0 if unused
  int snapshot = 0;
};
constexpr int kMaxSnapshotPoints = 8;

// The parent of each tree row, for recurrent layers. Row i is entry first + i; the entries before `first` are
// a drafter's earlier levels.
struct Ancestry {
  DeviceSpan<int> parents;  // by entry; -1 for a token that follows the slot's state
  int first = 0;
  bool is_drafters = false;  // a drafter's pass, in which not even a root may update the state
};

// A decode round is *small* up to these sizes. Attention is then bound by latency, not by reading keys.
constexpr int kShortContext = 2048;
constexpr int kSmallRoundRows = 64;

// The input of one forward pass. The host knows the spans' sizes, and the device writes their contents.
struct Batch {
  DeviceSpan<SequenceRows> runs;
  DeviceSpan<Row> rows;
  DeviceTable<int> near_cells;  // [row][j]: cell of the key at position - kNearKeys + 1 + j, or -1
  DeviceSpan<int> logit_rows;   // the row behind each row of logits; -1 for padding
  DeviceTable<int> blocks;      // the block tables, by slot
  bool is_split = false;  // context parallelism: other ranks have the other rows, whose KV is stored here too
  Ancestry ancestry;
  int prefill_rows = 0;      // about this many rows are in prefill chunks; a GPU picks its kernels by it
  bool is_small = false;     // see kShortContext; a GPU picks its kernels by this too
  bool shares_keys = false;  // all rows of a run see the same keys, as in an encoder; a GPU picks by this too
  ImageGrids images;
};

// Fills in a row that is not in a tree, so each of its keys is cached at the index of its position.
HOST_DEVICE inline void lay_out_chain_row(const Batch& batch, int row, int run, int slot, int position,
                                          Token token) {
  const DeviceSpan<int> blocks = batch.blocks[slot];
  batch.rows[row] = {token, position, cell_of(blocks, position), run};
  for (int j = 0, index = position - kNearKeys + 1; j < kNearKeys; ++j, ++index)
    batch.near_cells[row][j] = index >= 0 ? cell_of(blocks, index) : -1;
}

// Fills batch.near_cells for one node of a tree, or one row of a prefill chunk.
HOST_DEVICE void list_near_cells(const Batch& batch, const SequenceRows& run, int node, auto parent_of) {
  const DeviceSpan<int> blocks = batch.blocks[run.slot];
  int cells[kNearKeys];
  int above = node;  // counts from the run's first index, and turns negative in what was cached before
  for (int j = kNearKeys - 1; j >= 0; --j) {
    cells[j] = run.cached + above >= 0 ? cell_of(blocks, run.cached + above) : -1;
    above = run.is_prefill || above <= 0 ? above - 1 : parent_of(above);
  }
  for (int j = 0; j < kNearKeys; ++j) batch.near_cells[run.first_row + node][j] = cells[j];
}

// The number of rows and logit rows without padding, which only the device knows.
struct BatchTotals {
  int rows;
  int logits;
};

// The run that holds `row`: a binary search for the last one that starts at or before it.
HOST_DEVICE inline int find_run(DeviceSpan<SequenceRows> runs, int row) {
  int low = 0;
  for (int high = runs.size - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (runs[middle].first_row <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// The token that the target model sampled after one row.
struct SampledToken {
  Token token;
  float logprob;
};

// Whether the neural drafter predicted the token after the root, with or without a row for it.
enum class FirstDraft : std::int8_t { kNone, kWrong, kRight };

// Statistics of one tree's draft tokens.
struct DraftCounts {
  std::int8_t verified;
  std::int8_t proposed;  // including those that were trimmed before verification
  std::int8_t verified_depth;
  std::int8_t proposed_depth;
  FirstDraft first;
  std::uint8_t claimed;  // the neural drafter's total probability for the root's children, in 255ths
};

// What one round produced for one sequence: the accepted draft tokens, then one bonus token.
struct Outcome {
  int count;
  DraftCounts drafts;
  Finish finish;
  int cached;  // this and first_logit are copied from its SequenceRows
  int first_logit;
  std::int8_t path[kMaxNodes];  // the node at which each token was sampled
  SampledToken samples[kMaxNodes];
};

// Calls move(node, depth) for each node of an accepted path whose KV is not yet at the index of its position.
// Ascending order matters: the path {0, 2, 3} must read index 2 before it overwrites it.
HOST_DEVICE void for_each_move(const auto* path, int count, auto move) {
  for (int depth = 1; depth < count; ++depth) {
    if (path[depth] != depth) move(path[depth], depth);
  }
}

}  // namespace forerun
