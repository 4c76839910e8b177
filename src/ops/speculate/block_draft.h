#pragma once

#include <cmath>

#include "ops/speculate/draft_top_k.h"

// The ops of block drafters, such as DFlash, which draft a block of tokens in one pass.
namespace forerun {

// Builds each sequence's draft block: the root, then mask tokens, in the cells after the committed ones. One
// item is a row.
struct BuildBlockBatchOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  Token mask;
  int size;
  bool moving_edge;  // the sliding window moves with each row; else all windows start where the root's does
  Batch causal;
  Batch whole;  // for bidirectional attention: the same runs, but every row sees what the last one sees

  int items() const { return causal.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    const int seq = row / size;
    const int step = row % size;
    const int slot = seqs[seq].slot;
    const bool drafts = trees[seq].has_neural_drafts;
    const int cached = drafts ? sequences.slots[slot].cached : 0;
    if (step == 0)
      causal.runs[seq] = {.slot = slot, .cached = cached, .rows = drafts ? size : 0, .first_row = row};
    causal.rows[row] = whole.rows[row] = Row::padding();
    if (!drafts) return;
    lay_out_chain_row(causal, row, seq, slot, cached + step, step == 0 ? trees[seq].token[0] : mask);
    lay_out_chain_row(whole, row, seq, slot, cached + size - 1, mask);
    const int edge = moving_edge ? step : 0;
    causal.rows[row].extra_keys = step - edge;
    whole.rows[row].extra_keys = size - 1 - edge;
  }
};

// Turns committed rows that are already outside the window into padding, since in a ring buffer they would
// race with later rows for their cells. One item is a row.
struct MaskOldRowsOp {
  Batch batch;
  int window;

  int items() const { return batch.rows.size; }

  HOST_DEVICE void operator()(int i) const {
    Row& row = batch.rows[i];
    if (row.run >= 0 && row.position < batch.runs[row.run].cached + batch.runs[row.run].rows - window)
      row.run = -1;
  }
};

// Finds the row of the draft block that predicts a tree node's children. One item is a row of the tree level.
struct MapBlockRowsOp {
  DeviceSpan<Row> rows;
  int size;
  int step;
  DeviceSpan<int> block_rows;

  int items() const { return rows.size; }

  HOST_DEVICE void operator()(int row) const {
    block_rows[row] = rows[row].run < 0 ? -1 : rows[row].run * size + step;
  }
};

// DFlash 2's causal convolution over the rows of a block. One item is a row and a channel.
struct BlockConvOp {
  Matrix in;
  const float* base;  // [tap][channel]
  Matrix dynamic;     // by row: [tap][group], from `first` on
  int first;
  int taps;
  int group;
  int size;
  Matrix out;
  bool adds;

  int items() const { return in.rows * in.cols; }

  HOST_DEVICE void operator()(int i) const {
    const int row = i / in.cols;
    const int channel = i % in.cols;
    float sum = adds ? out.row<float>(row)[channel] : 0;
    for (int tap = 0; tap < taps && tap <= row % size; ++tap) {
      const int at = tap * in.cols + channel;
      sum += (base[at] + dynamic.row<float>(row)[first + at / group]) * in.row<float>(row - tap)[channel];
    }
    out.row<float>(row)[channel] = sum;
  }
};

// The kind of Markov head, which biases a draft's logits by the token before it. kSelector is DFlash 2's.
enum class Markov { kNone, kVanilla, kGated, kRnn, kSelector };

// Turns the previous token's embedding into the Markov bias's input, in place. One item is a row and a
// channel.
struct MarkovMixOp {
  Markov kind;
  Matrix embedded;
  Matrix projected;
  Matrix states;

  int items() const { return embedded.rows * embedded.cols; }

  HOST_DEVICE void operator()(int i) const {
    const int rank = embedded.cols;
    const float* own = projected.row<float>(i / rank) + i % rank;
    float& value = embedded.row<float>(i / rank)[i % rank];
    if (kind != Markov::kRnn) {
      value *= kind == Markov::kGated ? sigmoid(own[0]) : own[0];
      return;
    }
    float& state = states.row<float>(i / rank)[i % rank];
    state = sigmoid(own[0]) * state + (1 - sigmoid(own[0])) * tanhf(own[rank]);
    value = tanhf(own[2 * rank]);
  }
};

}  // namespace forerun
