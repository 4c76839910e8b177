#pragma once

#include "ops/gate.h"
#include "ops/layer/moe.h"
#include "ops/row_math.h"

// Element-wise ops that gate or scale values.
namespace forerun {

// values *= sigmoid(gates). With a `step` of 0, one gate serves a whole row. One item is a Piece.
struct SigmoidGateOp {
  Matrix values;
  Matrix gates;
  int first_gate;
  int step;

  int items() const { return Piece::count(values); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(values, item);
    const float* gate = gates.row<float>(row) + first_gate;
    map_range(
        team, first, end, [&](int col) { return TwoFloats{load(values, row, col), gate[col * step]}; },
        [&](int col, TwoFloats own) { store(values, row, col, own.first * sigmoid(own.second)); });
  }
};

// out = function(gain * in), for an activation that no matmul has fused. One item is a Piece.
struct ActivationOp {
  enum class Function { kSquaredRelu, kSilu, kGelu, kTanhGelu };

  Function function;
  Matrix in;
  Matrix out;
  float gain = 1;

  int items() const { return Piece::count(out); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    constexpr float kLinear = kGeluGate.linear;
    constexpr float kCubic = kGeluGate.cubic;
    const auto [row, first, end] = Piece(out, item);
    map_range(
        team, first, end, [&](int col) { return gain * in.row<float>(row)[col]; },
        [&](int col, float x) {
          const float factor = function == Function::kSilu       ? sigmoid(x)
                               : function == Function::kGelu     ? 0.5F * (1 + erff(x * 0.70710678F))
                               : function == Function::kTanhGelu ? sigmoid(x * (kLinear + kCubic * x * x))
                                                                 : fmaxf(x, 0);
          store(out, row, col, x * factor);
        });
  }
};

// Llama 4's attention temperature: multiplies the queries at position p by 1 + beta ln(1 + floor(p /
// period)). One item is a Piece.
struct ScaleQueriesOp {
  DeviceSpan<Row> rows;
  float beta;
  int period;
  Matrix queries;

  int items() const { return Piece::count(queries); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(queries, item);
    const int periods = rows[row].position / period;
    if (periods == 0) return;
    const float factor = 1 + beta * logf(static_cast<float>(1 + periods));
    for (int col = first + team.rank(); col < end; col += team.size()) queries.row<float>(row)[col] *= factor;
  }
};

// Logit soft-capping: cap * tanh(logit / cap). One item is a Piece.
struct SoftcapOp {
  Matrix logits;
  float cap;

  int items() const { return Piece::count(logits); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(logits, item);
    float* values = logits.row<float>(row);
    const float slope = 2 / cap;
    for (int col = first + team.rank(); col < end; col += team.size())
      values[col] = cap * (2 * sigmoid(values[col] * slope) - 1);
  }
};

// Gemma's per-layer input: adds the columns from `first` on of the per-layer embedding and of the normed
// projection of the main embedding, and gates the sum with GELU. One item is a row.
struct PerLayerInputOp {
  Matrix gates;
  Matrix looked_up;
  Matrix projected;
  int first;
  const float* scale;  // of the projection's norm
  float epsilon;
  Matrix out;

  int items() const { return out.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const float* projection = projected.row<float>(row) + first;
    const float factor = inverse_rms(team, projection, out.cols, 0, epsilon);
    const float gain = sqrtf(static_cast<float>(out.cols));
    for (int i = team.rank(); i < out.cols; i += team.size()) {
      const float input = projection[i] * factor * scale[i] + looked_up.row<float>(row)[first + i] * gain;
      const float gate = gates.row<float>(row)[i];
      store(out, row, i,
            gate * (1 + tanhf(0.7978845608F * gate * (1 + 0.044715F * gate * gate))) * input / sqrtf(8));
    }
  }
};

// Multiplies MoE routing weights by a per-expert gain. One item is one of a row's top-k choices.
struct ScaleRoutingWeightsOp {
  DeviceTable<ExpertChoice> choices;
  int rows;
  const float* gains;

  int items() const { return rows * choices.width; }

  HOST_DEVICE void operator()(int i) const {
    ExpertChoice& choice = choices.data[i];
    if (choice.expert >= 0) choice.weight *= gains[choice.expert];
  }
};

}  // namespace forerun
