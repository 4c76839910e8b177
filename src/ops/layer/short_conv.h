#pragma once

#include "ops/row_math.h"
#include "ops/team.h"
#include "state/recurrent_state.h"

// The ops of recurrent layers whose whole state is their last few tokens' raw inputs.
namespace forerun {

constexpr int kMaxShortConvSpan = 16;  // tokens

// One row's view of its own and its predecessors' raw inputs.
struct RecentTokens {
  const float* tokens[kMaxShortConvSpan];  // see Recurrence::list_tokens()
  float* pending;                          // null if the row is settled

  HOST_DEVICE RecentTokens(const Recurrence& pass, int row) {
    const SequenceRows run = pass.batch.runs[pass.batch.rows[row].run];
    pass.list_tokens(run, row, tokens);
    pending = pass.targets(run, row).raw;
  }

  // Keeps one of the row's own inputs for the commit, and for a drafter's later levels.
  HOST_DEVICE void keep(int channel) const {
    if (pending != nullptr) pending[channel] = tokens[0][channel];
  }
};

// LFM2's gated convolution: out = C * conv(B * x). pass.raw has B, x and C, of which the first two are the
// raw inputs. One item is a Piece of `out`.
struct ShortConvOp {
  Recurrence pass;
  const float* filters;  // [tokens back][channel]
  const float* biases;   // may be null
  Matrix out;

  int items() const { return Piece::count(out); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    if (pass.batch.rows[row].run < 0) return;
    const RecentTokens recent(pass, row);
    for (int col = first + team.rank(); col < end; col += team.size()) {
      float sum = biases != nullptr ? biases[col] : 0;
      for (int back = 0; back < kMaxShortConvSpan && recent.tokens[back] != nullptr; ++back)
        sum +=
            filters[back * out.cols + col] * recent.tokens[back][col] * recent.tokens[back][out.cols + col];
      store(out, row, col, sum * recent.tokens[0][2 * out.cols + col]);
      recent.keep(col);
      recent.keep(out.cols + col);
    }
  }
};

}  // namespace forerun
