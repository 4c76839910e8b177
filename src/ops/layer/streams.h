#pragma once

#include "ops/row_math.h"
#include "ops/team.h"

// The ops of hyper-connections, in which the residual is several *streams* of the hidden size. A row of
// `streams` has them side by side in fp32, without padding.
namespace forerun {

constexpr int kMaxStreams = 4;

// One column of all streams. Those that the model lacks are 0.
struct StreamColumn {
  float at[kMaxStreams];

  // The loads are unconditional, so that a GPU has them in flight together.
  HOST_DEVICE static StreamColumn of(Matrix streams, int row, int col, int width) {
    StreamColumn column{};
    for (int i = 0; i < kMaxStreams; ++i) {
      const bool exists = i * width < streams.cols;
      const float value = load(streams, row, (exists ? i * width : 0) + col);
      column.at[i] = exists ? value : 0;
    }
    return column;
  }
};

// A column of the streams, and of the branch that is added to them.
struct BranchColumn {
  StreamColumn streams;
  float branch;

  HOST_DEVICE static BranchColumn of(Matrix streams, Matrix branch, int row, int col) {
    return {StreamColumn::of(streams, row, col, branch.cols), branch.row<float>(row)[col]};
  }
};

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
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    const int count = streams.cols / out.cols;
    const auto read = [&](int col) {
      const StreamColumn own = StreamColumn::of(streams, row, col, out.cols);
      const StreamColumn logits =
          gates.data != nullptr ? StreamColumn::of(gates, row, col, out.cols) : StreamColumn{};
      float sum = 0;
      for (int i = 0; i < kMaxStreams; ++i)
        sum += own.at[i] * (gates.data != nullptr ? sigmoid(logits.at[i]) : 1);
      return sum;
    };
    map_range(team, first, end, read, [&](int col, float sum) {
      store(out, row, col, sum / static_cast<float>(count));
      if (cleared.data != nullptr) cleared.row<float>(row)[col] = 0;
    });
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
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(branch, item);
    const int count = streams.cols / branch.cols;
    float weights[kMaxStreams];
    for (int i = 0; i < kMaxStreams; ++i)
      weights[i] =
          2 * sigmoid(logits.row<float>(row)[first_logit + lesser(i, count - 1)] / static_cast<float>(count));
    map_range(
        team, first, end, [&](int col) { return BranchColumn::of(streams, branch, row, col); },
        [&](int col, const BranchColumn& own) {
          for (int i = 0; i < kMaxStreams; ++i) {
            if (i < count)
              streams.row<float>(row)[i * branch.cols + col] = own.streams.at[i] + weights[i] * own.branch;
          }
        });
  }
};

// The logits of a manifold-constrained hyper-connection (mHC), as in DeepSeek-V4. For n streams there are n
// to read them, n to write the branch, and n * n to mix them.
struct MixLogits {
  // The projection's outputs: those of its weights rounded to bf16, and then those of the rounding errors.
  // With `parts` > 1, each stream is a row of the matmul and has its own block of weights. Only block i of
  // stream i's outputs is used, and at() adds these up.
  Matrix projected;
  int parts;
  const float* scales;  // this and `biases` are by logit
  const float* biases;
  float epsilon;

  HOST_DEVICE int count() const { return projected.cols / parts / 2; }

  HOST_DEVICE float at(int row, int i) const {
    float sum = 0;
    for (int part = 0; part < kMaxStreams; ++part) {
      const int own = lesser(part, parts - 1);
      const float* pair = projected.row<float>(row * parts + own) + 2 * own * count() + i;
      sum += (pair[0] + pair[count()]) * (part < parts ? 1.0F : 0.0F);
    }
    return sum * scales[i] + biases[i];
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
  static constexpr bool kReadsAhead = true;

  Matrix streams;
  MixLogits logits;
  Matrix input;
  // These are left out after the last layer.
  DeviceSpan<StreamMix> mixes = {};
  int sinkhorn_rounds = 0;
  Matrix cleared = {};  // the branch's output, which is zeroed

  int items() const { return mixes.size + Piece::count(input); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int count = streams.cols / input.cols;
    team.prefetch(logits.scales, logits.count());
    team.prefetch(logits.biases, logits.count());
    team.await_inputs();
    if (item < mixes.size) return write_mix(team, item, count);
    const auto [row, first, end] = Piece(input, item - mixes.size);
    float weights[kMaxStreams];
    for (int i = 0; i < kMaxStreams; ++i)
      weights[i] = sigmoid(logits.at(row, lesser(i, count - 1))) + logits.epsilon;
    map_range(
        team, first, end, [&](int col) { return StreamColumn::of(streams, row, col, input.cols); },
        [&](int col, const StreamColumn& own) {
          float sum = 0;
          for (int i = 0; i < kMaxStreams; ++i) sum += weights[i] * own.at[i];
          input.row<float>(row)[col] = sum;
          if (cleared.data != nullptr) cleared.row<float>(row)[col] = 0;
        });
  }

 private:
  // The team gathers the logits in the row's StreamMix, and one thread normalises them.
  HOST_DEVICE void write_mix(auto& team, int row, int count) const {
    for (int k = team.rank(); k < (1 + kMaxStreams) * kMaxStreams; k += team.size()) {
      const int i = k / kMaxStreams;
      const int j = k % kMaxStreams;
      const float logit = i <= count && j < count ? logits.at(row, (1 + i) * count + j) : -INFINITY;
      (i == 0 ? mixes[row].write : mixes[row].mix[i - 1])[j] = logit;
    }
    team.sync();
    if (team.rank() == 0) mixes[row] = normalized(mixes[row], count);
  }

  // The loops have fixed bounds, so that a GPU keeps the matrix in registers.
  HOST_DEVICE StreamMix normalized(StreamMix result, int count) const {
    for (int i = 0; i < kMaxStreams; ++i) {
      result.write[i] = 2 * sigmoid(result.write[i]);
      float (&own)[kMaxStreams] = result.mix[i];
      float top = -INFINITY;
      float total = 0;
      for (const float value : own) top = fmaxf(top, value);
      for (float& value : own) total += value = expf(value - top);
      for (int j = 0; j < kMaxStreams; ++j)
        own[j] = i < count && j < count ? own[j] * reciprocal(total) + logits.epsilon : 0;
    }
    // Sinkhorn's iteration makes the matrix doubly stochastic.
    const auto normalize = [&](auto element) {
      for (int i = 0; i < kMaxStreams; ++i) {
        float total = 0;
        for (int j = 0; j < kMaxStreams; ++j) total += element(i, j);
        const float factor = reciprocal(total + logits.epsilon);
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
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(branch, item);
    const int count = streams.cols / branch.cols;
    const StreamMix mix = mixes[row];
    map_range(
        team, first, end, [&](int col) { return BranchColumn::of(streams, branch, row, col); },
        [&](int col, const BranchColumn& own) {
          for (int j = 0; j < kMaxStreams; ++j) {
            float sum = mix.write[j] * own.branch;
            for (int i = 0; i < kMaxStreams; ++i) sum += mix.mix[i][j] * own.streams.at[i];
            if (j < count) streams.row<float>(row)[j * branch.cols + col] = sum;
          }
        });
  }
};

}  // namespace forerun
