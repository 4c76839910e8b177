#pragma once

#include "ops/row_math.h"
#include "ops/team.h"

// The ops of hyper-connections, in which the residual is several *streams* of the hidden size. A row of
// `streams` has them side by side in fp32, without padding.
namespace forerun {

constexpr int kMaxStreams = 4;

// Sets every stream to `common`, plus its own row of `stacked` if that is given. One item is a Piece of
// `common`.
struct FillStreamsOp {
  Matrix common;
  Matrix streams;
  Matrix stacked = {};  // as StackStreamsOp lays them out

  int items() const { return Piece::count(common); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(common, item);
    const int count = streams.cols / common.cols;
    for (int i = 0; i < count; ++i) {
      for (int col = first + team.rank(); col < end; col += team.size()) {
        const float own = stacked.data != nullptr ? stacked.row<float>(row * count + i)[col] : 0;
        streams.row<float>(row)[i * common.cols + col] = common.row<float>(row)[col] + own;
      }
    }
  }
};

// Gives each stream a row of its own, for a matmul. One item is a Piece of `stacked`.
struct StackStreamsOp {
  Matrix streams;
  Matrix stacked;

  int items() const { return Piece::count(stacked); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(stacked, item);
    const int count = streams.cols / stacked.cols;
    const float* stream = streams.row<float>(row / count) + row % count * stacked.cols;
    for (int col = first + team.rank(); col < end; col += team.size()) store(stacked, row, col, stream[col]);
  }
};

// The mean of the streams, each times the sigmoid of its `gates` if they are given. One item is a Piece of
// `out`.
struct MeanStreamsOp {
  Matrix streams;  // may have the back end's activation type, like `out`
  Matrix out;
  Matrix gates = {};
  Matrix cleared = {};  // if given, it is zeroed; it has the shape of `out`

  int items() const { return Piece::count(out); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    const int count = streams.cols / out.cols;
    for (int col = first + team.rank(); col < end; col += team.size()) {
      float sum = 0;
      for (int at = col; at < streams.cols; at += out.cols)
        sum += load(streams, row, at) * (gates.data != nullptr ? sigmoid(gates.row<float>(row)[at]) : 1);
      store(out, row, col, sum / static_cast<float>(count));
      if (cleared.data != nullptr) cleared.row<float>(row)[col] = 0;
    }
  }
};

// Qwen4's write: stream i gains 2 sigmoid(logit i / streams) times the branch. One item is a Piece of
// `branch`.
struct InjectBranchOp {
  Matrix branch;
  Matrix logits;
  int first_logit;
  Matrix streams;

  int items() const { return Piece::count(branch); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(branch, item);
    const int count = streams.cols / branch.cols;
    for (int i = 0; i < count; ++i) {
      const float weight = 2 * sigmoid(logits.row<float>(row)[first_logit + i] / static_cast<float>(count));
      for (int col = first + team.rank(); col < end; col += team.size())
        streams.row<float>(row)[i * branch.cols + col] += weight * branch.row<float>(row)[col];
    }
  }
};

// The logits of a manifold-constrained hyper-connection (mHC), as in DeepSeek-V4. For n streams there are n
// to read them, n to write the branch, and n * n to mix them.
struct MixLogits {
  // The projection's outputs: those of its weights rounded to bf16, and then those of the rounding errors.
  Matrix projected;
  const float* scales;  // this and `biases` are by logit
  const float* biases;
  float epsilon;

  HOST_DEVICE float at(int row, int i) const {
    const float* own = projected.row<float>(row) + i;
    return (own[0] + own[projected.cols / 2]) * scales[i] + biases[i];
  }
};

// How a branch goes back into the streams. Streams that the model lacks have zeros.
struct StreamMix {
  float write[kMaxStreams];
  float mix[kMaxStreams][kMaxStreams];  // [from][to]
};

// mHC before a branch: sums the streams into its input, and works out each row's StreamMix. One item is a
// Piece of `input`, or a row of `mixes`.
struct ReadStreamsOp {
  Matrix streams;
  MixLogits logits;
  Matrix input;
  // These are left out after the last layer.
  DeviceSpan<StreamMix> mixes = {};
  int sinkhorn_rounds = 0;
  Matrix cleared = {};  // the branch's output, which is zeroed

  int items() const { return mixes.size + Piece::count(input); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int count = streams.cols / input.cols;
    if (item < mixes.size) {
      if (team.rank() == 0) mixes[item] = mix_of(item, count);
      return;
    }
    const auto [row, first, end] = Piece(input, item - mixes.size);
    float* sum = input.row<float>(row);
    for (int i = 0; i < count; ++i) {
      const float weight = sigmoid(logits.at(row, i)) + logits.epsilon;
      const float* stream = streams.row<float>(row) + i * input.cols;
      for (int col = first + team.rank(); col < end; col += team.size())
        sum[col] = (i > 0 ? sum[col] : 0) + weight * stream[col];
    }
    for (int col = first + team.rank(); col < end && cleared.data != nullptr; col += team.size())
      cleared.row<float>(row)[col] = 0;
  }

 private:
  // The loops have fixed bounds, so that a GPU keeps the matrix in registers.
  HOST_DEVICE StreamMix mix_of(int row, int count) const {
    StreamMix result{};
    for (int i = 0; i < kMaxStreams; ++i) {
      if (i >= count) continue;
      result.write[i] = 2 * sigmoid(logits.at(row, count + i));
      float (&own)[kMaxStreams] = result.mix[i];
      float top = -INFINITY;
      float total = 0;
      for (int j = 0; j < kMaxStreams; ++j) {
        own[j] = j < count ? logits.at(row, (2 + i) * count + j) : -INFINITY;
        top = fmaxf(top, own[j]);
      }
      for (float& value : own) total += value = expf(value - top);
      for (int j = 0; j < kMaxStreams; ++j) own[j] = j < count ? own[j] / total + logits.epsilon : 0;
    }
    // Sinkhorn's iteration makes the matrix doubly stochastic.
    const auto normalize = [&](auto element) {
      for (int i = 0; i < kMaxStreams; ++i) {
        float total = 0;
        for (int j = 0; j < kMaxStreams; ++j) total += element(i, j);
        const float factor = 1 / (total + logits.epsilon);
        for (int j = 0; j < kMaxStreams; ++j) element(i, j) *= factor;
      }
    };
    for (int round = 0; round < sinkhorn_rounds; ++round) {
      if (round > 0) normalize([&](int i, int j) -> float& { return result.mix[i][j]; });
      normalize([&](int i, int j) -> float& { return result.mix[j][i]; });
    }
    return result;
  }
};

// mHC after a branch: mixes the streams in place, and adds the branch. One item is a Piece of `branch`.
struct WriteStreamsOp {
  Matrix branch;
  DeviceSpan<StreamMix> mixes;
  Matrix streams;

  int items() const { return Piece::count(branch); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(branch, item);
    const int count = streams.cols / branch.cols;
    const StreamMix own = mixes[row];
    for (int col = first + team.rank(); col < end; col += team.size()) {
      float* values = streams.row<float>(row) + col;
      float before[kMaxStreams];
      for (int i = 0; i < kMaxStreams; ++i) before[i] = i < count ? values[i * branch.cols] : 0;
      for (int j = 0; j < kMaxStreams; ++j) {
        float sum = own.write[j] * branch.row<float>(row)[col];
        for (int i = 0; i < kMaxStreams; ++i) sum += own.mix[i][j] * before[i];
        if (j < count) values[j * branch.cols] = sum;
      }
    }
  }
};

}  // namespace forerun
