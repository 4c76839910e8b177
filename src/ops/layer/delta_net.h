#pragma once

#include "ops/layer/moe.h"
#include "ops/row_math.h"
#include "state/recurrent_state.h"

// The ops before and after the delta rule in a Gated DeltaNet layer.
namespace forerun {

// Returns the sum of the squares of this thread's outputs. The CPU's team has a SIMD overload.
HOST_DEVICE float convolve(auto& team, const Convolution& op) {
  float squares = 0;
  for (int col = op.first + team.rank(); col < op.end; col += team.size()) {
    float taps[kMaxTaps];
    float inputs[kMaxTaps];
    for (int back = 0; back < kMaxTaps; ++back)
      taps[back] = op.tokens[back] != nullptr ? op.filters[back * op.channels + col] : 0;
    team.await_inputs();
    for (int back = 0; back < kMaxTaps; ++back)
      inputs[back] = op.tokens[back] != nullptr ? op.tokens[back][col] : 0;
    float sum = 0;
    for (int back = 0; back < kMaxTaps; ++back) sum += taps[back] * inputs[back];
    sum *= sigmoid(sum);
    squares += sum * sum;
    op.out[col] = sum;
  }
  return squares;
}

// The causal conv1d and SiLU, then the L2 norm of queries and keys. The decays and rates are computed as one
// more head. One item is a row and `together` heads.
struct CausalConvOp {
  static constexpr bool kReadsAhead = true;
  static constexpr bool kByHead = true;

  Recurrence pass;
  const float* filters;  // [tap][channel]
  Matrix factors;        // the logits of all heads' rates, then those of their decays
  const float* decay_logs;
  const float* decay_biases;
  int together;  // heads in an item

  HOST_DEVICE int heads() const { return 2 * pass.cache.shape.key_heads + pass.cache.shape.value_heads + 1; }
  HOST_DEVICE int parts() const { return ceil_div(heads(), together); }

  int items() const { return pass.batch.rows.size * parts(); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / parts();
    if (pass.batch.rows[row].run < 0) return;
    const SequenceRows run = pass.batch.runs[pass.batch.rows[row].run];
    const bool waits = !pass.is_settled(run);
    const int entry = pass.batch.ancestry.first + row;
    Convolution op{.filters = filters,
                   .channels = pass.cache.shape.channels(),
                   .out = waits ? pass.pending_mixed(pass.first_layer, entry) : pass.mixed.row<float>(row)};
    list_tokens(run, row, op.tokens);
    const int first = item % parts() * together;
    for (int head = first; head < lesser(first + together, heads()); ++head)
      mix_head(team, row, head - 2 * pass.cache.shape.key_heads, op,
               waits ? pass.pending_raw(pass.first_layer, entry) : nullptr);
  }

 private:
  // `head` counts value heads, and is negative for queries and keys. A non-null `saved` gets the raw inputs.
  HOST_DEVICE void mix_head(auto& team, int row, int head, Convolution& op, float* saved) const {
    const DeltaShape& shape = pass.cache.shape;
    if (head == shape.value_heads) return find_factors(team, row, op.out + shape.channels());
    const int width = head < 0 ? shape.key_width : shape.value_width;
    op.first = 2 * shape.keys() + head * width;
    op.end = op.first + width;
    const float squares = convolve(team, op);
    for (int col = op.first + team.rank(); saved != nullptr && col < op.end; col += team.size())
      saved[col] = op.tokens[0][col];
    if (head >= 0) return;
    const float scale =
        1 / sqrtf((team.sum(squares) + 1e-6F) * static_cast<float>(op.first < shape.keys() ? width : 1));
    for (int col = op.first + team.rank(); col < op.end; col += team.size()) op.out[col] *= scale;
  }

  HOST_DEVICE void list_tokens(const SequenceRows& run, int row, const float* (&tokens)[kMaxTaps]) const {
    const Ancestry& ancestry = pass.batch.ancestry;
    const int position = pass.batch.rows[row].position;
    const int known = lesser(pass.cache.shape.taps, position + 1);
    for (int back = 0, entry = ancestry.first + row; back < kMaxTaps; ++back) {
      tokens[back] = nullptr;
      if (back >= known) continue;
      if (entry < 0) {
        tokens[back] =
            pass.cache.of_slot(run.slot, pass.first_layer) + pass.cache.shape.ring_at(position - back);
        continue;
      }
      tokens[back] = entry >= ancestry.first ? pass.raw.row<float>(entry - ancestry.first)
                                             : pass.pending_raw(pass.first_layer, entry);
      entry = !pass.is_settled(run) ? ancestry.parents[entry] : row - back > run.first_row ? entry - 1 : -1;
    }
  }

  HOST_DEVICE void find_factors(auto& team, int row, float* out) const {
    const float* logits = factors.row<float>(row);
    for (int head = team.rank(); head < pass.cache.shape.value_heads; head += team.size()) {
      const float speed = expf(decay_logs[head]);
      const float bias = decay_biases[head];
      team.await_inputs();
      const float rate = logits[head];
      const float x = logits[pass.cache.shape.value_heads + head] + bias;
      out[2 * head] = expf(-speed * (x > 20 ? x : log1pf(expf(x))));
      out[2 * head + 1] = sigmoid(rate);
    }
  }
};

// Advances the conv state past the settled tokens, and copies it to the snapshots that are due. One item is a
// layer, a sequence and a Piece of the channels.
struct UpdateConvStateOp {
  static constexpr bool kReadsAhead = true;

  Recurrence pass;

  HOST_DEVICE int pieces() const { return ceil_div(pass.cache.shape.channels(), int{Piece::kCols}); }
  int items() const { return pass.layers * pass.batch.runs.size * pieces(); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const DeltaShape& shape = pass.cache.shape;
    const int index = item / pieces() % pass.batch.runs.size;
    const int layer = pass.first_layer + item / pieces() / pass.batch.runs.size;
    const SequenceRows run = pass.batch.runs[index];
    const int end = run.cached + pass.settling(index);
    if (end == run.cached) return;
    float* own = pass.cache.of_slot(run.slot, layer);
    const int first_col = item % pieces() * Piece::kCols;
    const int end_col = lesser(first_col + Piece::kCols, shape.channels());
    const auto keep = [&](float* state, int length) {
      team.await_inputs();
      for (int position = greater(length - shape.taps + 1, 0); position < length; ++position) {
        const int at = shape.ring_at(position);
        const float* from =
            position < run.cached ? own + at : pass.raw_of(layer, index, position - run.cached);
        for (int col = first_col + team.rank(); col < end_col && from != state + at; col += team.size())
          state[at + col] = from[col];
      }
    };
    const DeviceSpan<SnapshotPoint> snapshot_points = pass.snapshot_points_of(run);
    for (int i = 0; i < snapshot_points.size; ++i) {
      if (snapshot_points[i].length > run.cached && snapshot_points[i].length <= end)
        keep(pass.cache.of_snapshot(snapshot_points[i].snapshot, layer), snapshot_points[i].length);
    }
    keep(own, end);
  }
};

// RMSNorm of the delta rule's output, times the SiLU of a gate. One item is a row and a head.
struct GatedRmsNormOp {
  static constexpr bool kByHead = true;

  Matrix scanned;
  Matrix gates;
  int first_gate;
  int width;
  const float* scale;
  float epsilon;
  Matrix out;

  int items() const { return out.rows * (out.cols / width); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / (out.cols / width);
    const int first = item % (out.cols / width) * width;
    const float* values = scanned.row<float>(row) + first;
    const float* gate = gates.row<float>(row) + first_gate + first;
    const float factor = inverse_rms(team, values, width, 0, epsilon);
    for (int i = team.rank(); i < width; i += team.size())
      store(out, row, first + i, values[i] * factor * scale[i] * gate[i] * sigmoid(gate[i]));
  }
};

// Copies a recurrent state, which is one fp32 row. One item is a Piece.
struct CopyStateOp {
  Matrix in;
  Matrix out;

  int items() const { return Piece::count(out); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    for (int col = first + team.rank(); col < end; col += team.size())
      out.row<float>(row)[col] = in.row<float>(row)[col];
  }
};

// Records the parents of a drafter's tree level in Ancestry. The parents' entries start at `before`, which is
// -1 if the recurrent state already includes them. One item is a row.
struct LinkLevelOp {
  DeviceSpan<int> sources;
  int before;
  Ancestry ancestry;

  int items() const { return sources.size; }

  HOST_DEVICE void operator()(int row) const {
    ancestry.parents[ancestry.first + row] = before < 0 ? -1 : before + sources[row];
  }
};

}  // namespace forerun
