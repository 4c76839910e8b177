#pragma once

#include "ops/operands.h"
#include "ops/row_math.h"
#include "ops/team.h"
#include "state/batch.h"

// The portable ops of encoders and of pooling.
namespace forerun {

// Fills in the rows of a batch of prompts, whose runs and block tables are ready. One item is a row.
struct LayOutPromptsOp {
  DeviceSpan<Token> tokens;
  Batch causal;
  Batch whole;  // for bidirectional attention: the same runs, but every row sees what the last one sees

  int items() const { return causal.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    const int index = find_run(causal.runs, row);
    const SequenceRows run = causal.runs[index];
    lay_out_chain_row(causal, row, index, run.slot, run.cached + row - run.first_row, tokens[row]);
    lay_out_chain_row(whole, row, index, run.slot, run.cached + run.rows - 1, tokens[row]);
  }
};

// Adds BERT's learnt vectors for each row's position and token type, in fp32. One item is a row.
struct AddPositionsOp {
  DeviceSpan<Row> rows;
  DeviceSpan<int> types;
  DeviceTable<float> by_position;
  DeviceTable<float> by_type;
  Matrix values;

  int items() const { return values.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const float* position = by_position[rows[row].position].data;
    const float* type = by_type[types[row]].data;
    float* own = values.row<float>(row);
    for (int col = team.rank(); col < values.cols; col += team.size()) own[col] += type[col] + position[col];
  }
};

// Reads fp32, and writes fp32, perhaps in place, or the back end's activation type. One item is a row.
struct LayerNormOp {
  Matrix values;
  Norm norm;
  Matrix out;

  int items() const { return values.rows; }
  bool runs_in_warps() const { return values.cols <= 2048; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const float* own = values.row<float>(row);
    float sum = 0;
    map_range(team, 0, values.cols, [&](int col) { return own[col]; }, [&](int, float x) { sum += x; });
    const float mean = team.sum(sum) / static_cast<float>(values.cols);
    const float factor = inverse_rms(team, own, values.cols, mean, norm.epsilon);
    map_range(
        team, 0, values.cols,
        [&](int col) { return (own[col] - mean) * factor * norm.scale[col] + norm.shift[col]; },
        [&](int col, float normed) { store(out, row, col, normed); });
  }
};

enum class Pooling { kFirst, kLast, kMean, kMax };

// Reduces each run's fp32 rows to one row of `out`. kMean leaves their sum. A run that continues a prompt
// also continues its row of `out`, so chunks change no bit. One item is a Piece of `out`.
struct PoolOp {
  Pooling pooling;
  DeviceSpan<SequenceRows> runs;
  Matrix in;
  Matrix out;

  int items() const { return Piece::count(out); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [index, first, end] = Piece(out, item);
    const SequenceRows run = runs[index];
    float* pooled = out.row<float>(index);
    for (int i = pooling == Pooling::kLast ? run.rows - 1 : 0; i < run.rows; ++i) {
      const bool replaces = pooling == Pooling::kLast || run.cached + i == 0;
      if (pooling == Pooling::kFirst && !replaces) return;
      const float* own = in.row<float>(run.first_row + i);
      for (int col = first + team.rank(); col < end; col += team.size()) {
        pooled[col] = replaces                    ? own[col]
                      : pooling == Pooling::kMean ? pooled[col] + own[col]
                                                  : fmaxf(pooled[col], own[col]);
      }
    }
  }
};

}  // namespace forerun
