#pragma once

#include "ops/layer/mla.h"

// The ops that pool groups of tokens into entries (see EntryMap): DeepSeek-V4's compressors, and the keys of
// Qwen4's indexer. Each token's inputs are cached, so an entry has the same bits however its tokens were
// batched.
namespace forerun {

// Copies `count` columns of `values`, from `first` on, to each row's cell. One item is a Piece of those.
struct StoreCellsOp {
  DeviceSpan<Row> rows;
  Matrix values;
  int first;
  int count;
  DeviceTable<Bf16> cells;

  HOST_DEVICE Matrix copied() const { return {.rows = values.rows, .cols = count}; }
  int items() const { return Piece::count(copied()); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, begin, end] = Piece(copied(), item);
    if (rows[row].run < 0) return;
    Bf16* cell = cells[rows[row].cell].data;
    map_range(
        team, begin, end, [&](int i) { return values.row<float>(row)[first + i]; },
        [&](int i, float value) { cell[i] = to_bf16(value); });
  }
};

// Makes one vector of an entry: a weighted sum of its tokens' values, an RMSNorm, and RoPE at the group's
// first position.
struct Compressor {
  int width = 0;
  // If set, the sum also has the group before. A token has two values: one for the next group, then its own.
  bool overlaps = false;
  int first_input = 0;  // where a token's values start among its inputs
  // The weights are a softmax over the tokens, for each channel. Its logits follow a token's values, and get
  // this bias, [position in the group][value]. If it is null, the sum is a plain mean.
  const float* biases = nullptr;
  const float* scale = nullptr;
  int first_rotated = 0;  // RoPE covers either the first or the last channels
  int first_out = 0;      // in the entry's cell
  int rotated_out = 0;    // the same, for the rotated channels

  HOST_DEVICE int values() const { return overlaps ? 2 * width : width; }  // of a token
};

// Each row that ends a group writes the group's entry. One item is a row and a compressor.
struct CompressOp {
  Batch batch;
  EntryMap entries;
  DeviceTable<Bf16> inputs;  // by token cell
  Compressor compressors[2];
  int count;
  float epsilon;
  DeviceSpan<float> frequencies;  // RoPE's
  float magnitude;
  bool interleaved_rope;
  Matrix pooled;  // scratch, as wide as a token's inputs
  DeviceTable<Bf16> cells;

  int items() const { return batch.rows.size * count; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / count;
    const int position = batch.rows[row].position;
    if (batch.rows[row].run < 0 || !entries.ends_group(position)) return;
    const Compressor& own = compressors[item % count];
    float* sums = pooled.row<float>(row) + own.first_input;
    for (int i = team.rank(); i < own.width; i += team.size()) sums[i] = pool(own, row, i);
    const float factor = inverse_rms(team, sums, own.width, 0, epsilon);
    const auto normed = [&](int i) { return sums[i] * factor * own.scale[i]; };
    Bf16* cell = cells[entries.cell(batch, row, entries.seen_at(position) - 1)].data;
    const int half = frequencies.size;
    for (int i = team.rank(); i < own.width; i += team.size()) {
      if (i < own.first_rotated || i >= own.first_rotated + 2 * half)
        cell[own.first_out + i] = to_bf16(normed(i));
    }
    for (int pair = team.rank(); pair < half; pair += team.size()) {
      const float angle = static_cast<float>(position + 1 - entries.ratio()) * frequencies[pair];
      const float cosine = cosf(angle) * magnitude;
      const float sine = sinf(angle) * magnitude;
      const int first = interleaved_rope ? 2 * pair : pair;
      const int second = interleaved_rope ? first + 1 : pair + half;
      const float a = normed(own.first_rotated + first);
      const float b = normed(own.first_rotated + second);
      cell[own.rotated_out + first] = to_bf16(a * cosine - b * sine);
      cell[own.rotated_out + second] = to_bf16(b * cosine + a * sine);
    }
  }

 private:
  // A thread reads its tokens alone, several at a time.
  struct OneThread {
    static constexpr int kLoadsInFlight = 16;

    HOST_DEVICE static int rank() { return 0; }
    HOST_DEVICE static int size() { return 1; }
  };

  // An online softmax, in the order of the positions.
  HOST_DEVICE float pool(const Compressor& own, int row, int channel) const {
    const int ratio = entries.ratio();
    const int start = batch.rows[row].position + 1 - ratio;
    const TokenCells cell_of_token(batch, row);
    float top = -INFINITY;
    float total = 0;
    float sum = 0;
    const int first = own.overlaps ? greater(start - ratio, 0) : start;
    const auto read = [&](int token) {
      const int value = own.overlaps && token >= start ? own.width + channel : channel;
      const Bf16* cached = inputs[cell_of_token(token)].data + own.first_input + value;
      const float logit =
          own.biases == nullptr
              ? 0
              : to_float(cached[own.values()]) + own.biases[(token & (ratio - 1)) * own.values() + value];
      return TwoFloats{logit, to_float(cached[0])};
    };
    OneThread thread;
    map_range(thread, first, start + ratio, read, [&](int, TwoFloats token) {
      const float higher = fmaxf(top, token.first);
      const float kept = expf(top - higher);
      const float weight = expf(token.first - higher);
      total = total * kept + weight;
      sum = sum * kept + weight * token.second;
      top = higher;
    });
    return sum / total;
  }
};

}  // namespace forerun
