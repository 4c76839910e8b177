#pragma once

#include "ops/layer/moe.h"
#include "ops/row_math.h"
#include "state/recurrent_state.h"

// The ops before and after the delta rule in a Gated DeltaNet or Mamba-2 layer.
namespace forerun {

// From raw to mixed inputs: the causal conv1d and SiLU, the L2 norm of queries and keys, and the decays and
// rates.
struct CausalConvOp {
  // One head of the queries, keys or values.
  struct Head {
    int raw;  // its first channel
    int mixed;
    int width;
    float squares_gain;  // the norm's factor on the sum of squares; 0 for a head without a norm

    HOST_DEVICE float squared_length(float squares) const { return (squares + 1e-6F) * squares_gain; }
    HOST_DEVICE float scale(float squares) const {
      return squares_gain == 0 ? 1 : 1 / sqrtf(squared_length(squares));
    }
  };

  Recurrence pass;
  const float* filters;  // [tap][channel]
  // The logits of all heads' rates, then those of their decays. Mamba-2 has one for both: that of its time
  // step.
  Matrix factors;
  const float* decay_logs;
  const float* decay_biases;
  // Only Mamba-2 has these.
  const float* biases = nullptr;  // by channel
  float least_step = 0;
  float most_step = INFINITY;

  HOST_DEVICE int heads() const { return 2 * pass.cache.shape.key_heads + pass.cache.shape.value_heads; }

  HOST_DEVICE Head head(int index) const {
    const DeltaShape& shape = pass.cache.shape;
    const int width = shape.key_width;
    const float gain = shape.is_mamba ? 0 : 1;
    if (index < shape.key_heads)
      return {index * width, shape.query_at(index), width, gain * static_cast<float>(width)};
    if (index < 2 * shape.key_heads)
      return {index * width, shape.key_at(index - shape.key_heads), width, gain};
    const int own = index - 2 * shape.key_heads;
    return {2 * shape.keys() + own * shape.value_width, shape.value_at(own), shape.value_width, 0};
  }

  HOST_DEVICE void find_factors(auto& team, int row, float* mixed) const {
    const DeltaShape& shape = pass.cache.shape;
    const float* logits = factors.row<float>(row);
    for (int head = team.rank(); head < shape.value_heads; head += team.size()) {
      const float speed = expf(decay_logs[head]);
      const float bias = decay_biases[head];
      team.await_inputs();
      const float logit = logits[shape.is_mamba ? head : shape.value_heads + head];
      const float step = fminf(fmaxf(softplus(logit + bias), least_step), most_step);
      // Clamped: a chunk takes differences of running sums of these logs, and a huge term would cost
      // precision.
      mixed[shape.factors_at(head)] = -fminf(speed * step, 30);
      mixed[shape.factors_at(head) + 1] = shape.is_mamba ? step : sigmoid(logits[head]);
    }
  }
};

// Advances the conv state and the open chunk past the settled tokens, and copies the conv state to the
// snapshots that are due. One item is a layer, a sequence and a Piece of the raw or of the mixed inputs.
struct SaveDeltaInputsOp {
  static constexpr bool kReadsAhead = true;

  static constexpr int kAtOnce = 4;  // loads in flight
  static constexpr int kCols = kAtOnce * Piece::kCols;

  Recurrence pass;

  HOST_DEVICE int raw_pieces() const { return ceil_div(pass.cache.shape.channels(), int{kCols}); }
  HOST_DEVICE int pieces() const { return raw_pieces() + ceil_div(pass.cache.shape.query_at(0), int{kCols}); }
  int items() const {
    return pass.batch.ancestry.is_drafters ? 0 : pass.layers * pass.batch.runs.size * pieces();
  }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const DeltaShape& shape = pass.cache.shape;
    const int index = item / pieces() % pass.batch.runs.size;
    const int layer = pass.first_layer + item / pieces() / pass.batch.runs.size;
    const SequenceRows run = pass.batch.runs[index];
    const int end = run.cached + pass.settling(index);
    if (end == run.cached) return;
    float* own = pass.cache.of_slot(run.slot, layer);
    const bool is_raw = item % pieces() < raw_pieces();
    const int first_col = (item % pieces() - (is_raw ? 0 : raw_pieces())) * kCols;
    const int end_col = lesser(first_col + kCols, is_raw ? shape.channels() : shape.query_at(0));
    const auto copy = [&](const float* from, float* to) {
      team.await_inputs();
      for (int col = first_col + team.rank(); col < end_col && from != to; col += kAtOnce * team.size()) {
        float values[kAtOnce];
        for (int i = 0; i < kAtOnce; ++i) values[i] = from[lesser(col + i * team.size(), end_col - 1)];
        for (int i = 0; i < kAtOnce; ++i) {
          if (col + i * team.size() < end_col) to[col + i * team.size()] = values[i];
        }
      }
    };
    if (!is_raw) {
      for (int position = greater(chunk_start(end), run.cached); position < end; ++position)
        copy(pass.inputs_of(layer, index, position - run.cached).mixed, own + shape.open_chunk_at(position));
      return;
    }
    const auto keep_ring = [&](float* state, int length) {
      for (int position = greater(length - shape.taps + 1, 0); position < length; ++position) {
        const int at = shape.ring_at(position);
        copy(position < run.cached ? own + at : pass.inputs_of(layer, index, position - run.cached).raw,
             state + at);
      }
    };
    const DeviceSpan<SnapshotPoint> snapshot_points = pass.snapshot_points_of(run);
    for (int i = 0; i < snapshot_points.size; ++i) {
      if (snapshot_points[i].length > run.cached && snapshot_points[i].length <= end)
        keep_ring(pass.cache.of_snapshot(snapshot_points[i].snapshot, layer), snapshot_points[i].length);
    }
    keep_ring(own, end);
  }
};

// RMSNorm of the delta rule's output, times the SiLU of a gate. One item is a row and a head.
struct GatedRmsNormOp {
  Matrix scanned;
  int stride;  // of the heads in `scanned`
  Matrix gates;
  int first_gate;
  int width;
  const float* scale;
  float epsilon;
  Matrix out;
  bool is_sigmoid = false;  // in place of the SiLU

  HOST_DEVICE int heads() const { return out.cols / width; }
  HOST_DEVICE int items() const { return out.rows * heads(); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / heads();
    const int first = item % heads() * width;
    const float* values = scanned.row<float>(row) + item % heads() * stride;
    const float* gate = gates.row<float>(row) + first_gate + first;
    const float factor = inverse_rms(team, values, width, 0, epsilon);
    for (int i = team.rank(); i < width; i += team.size())
      store(out, row, first + i,
            values[i] * factor * scale[i] * (is_sigmoid ? 1 : gate[i]) * sigmoid(gate[i]));
  }
};

// What follows the delta rule in a forward pass. It is one op so that a back end may run the two side by
// side.
struct FinishDeltaRuleOp {
  SaveDeltaInputsOp save;
  GatedRmsNormOp norm;
};

// Mamba-2's output before its norm: (the scan's output + D x) times the SiLU of a gate. One item is a Piece
// of `out`.
struct MambaGateOp {
  static constexpr bool kReadsAhead = true;

  Recurrence pass;
  Matrix scanned;
  const float* skips;  // D, by head
  int first_gate;      // in pass.raw
  Matrix out;

  int items() const { return Piece::count(out); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    const int run = pass.batch.rows[row].run;
    if (run < 0) return;
    const DeltaShape& shape = pass.cache.shape;
    const float* mixed = pass.targets(pass.batch.runs[run], row).mixed;
    team.prefetch(skips, shape.value_heads);
    team.await_inputs();
    const auto read = [&](int col) {
      const int head = col / shape.value_width;
      const int i = col % shape.value_width;
      return TwoFloats{scanned.row<float>(row)[head * shape.value_stride() + i] +
                           skips[head] * DeltaShape::mixed_element(mixed + shape.value_at(head), i),
                       pass.raw.row<float>(row)[first_gate + col]};
    };
    map_range(team, first, end, read, [&](int col, TwoFloats own) {
      out.row<float>(row)[col] = own.first * own.second * sigmoid(own.second);
    });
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
