#pragma once

#include "ops/layer/short_conv.h"
#include "ops/table_rows.h"

// The ops of Qwen4's n-gram embedding. A token's raw inputs are those of the convolution, and then its id.
namespace forerun {

constexpr int kMaxNgram = 4;

// Writes each row's token id to its raw inputs. A float holds any id exactly. One item is a row.
struct StoreTokenIdsOp {
  Recurrence pass;

  int items() const { return pass.batch.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    pass.raw.row<float>(row)[pass.cache.shape.channels() - 1] =
        static_cast<float>(pass.batch.rows[row].token);
  }
};

// One of the hash tables, which lie one after another.
struct NgramHead {
  int order;  // the number of tokens that it hashes
  std::int64_t first_row;
  std::int64_t rows;
};

// Looks up each head's row for the last tokens. Tokens up to an earlier EOS count as EOS. One item is a row
// and a head.
struct NgramLookupOp {
  Recurrence pass;
  DeviceSpan<NgramHead> heads;
  std::uint64_t multipliers[kMaxNgram];  // by tokens back
  Token eos;
  TableRows table;
  Matrix out;

  int items() const { return out.rows * heads.size; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / heads.size;
    if (pass.batch.rows[row].run < 0) return;
    const RecentTokens recent(pass, row);
    const NgramHead head = heads[item % heads.size];
    const int id_channel = pass.cache.shape.channels() - 1;
    std::uint64_t hash = 0;
    bool has_ended = false;
    for (int back = 0; back < head.order; ++back) {
      const float* inputs = recent.tokens[back];
      const Token token = has_ended || inputs == nullptr ? eos : static_cast<Token>(inputs[id_channel]);
      has_ended = back > 0 && token == eos;
      hash ^= token * multipliers[back];
    }
    const int width = out.cols / heads.size;
    const auto found = static_cast<std::int64_t>(head.first_row + hash % head.rows);
    for (int i = team.rank(); i < width; i += team.size())
      store(out, row, item % heads.size * width + i, table.at(found, i));
    if (team.rank() == 0 && item % heads.size == 0) recent.keep(id_channel);
  }
};

// Gates the embedding's value for each stream, by how well its key matches the stream. One item is a row and
// a stream.
struct NgramGateOp {
  Matrix queries;    // the normed streams
  Matrix projected;  // a normed key for each stream, and then the value
  Matrix gated;

  HOST_DEVICE int width() const { return projected.cols - queries.cols; }
  HOST_DEVICE int streams() const { return queries.cols / width(); }
  int items() const { return queries.rows * streams(); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / streams();
    const int first = item % streams() * width();
    const float* own = projected.row<float>(row);
    float score = 0;
    for (int i = team.rank(); i < width(); i += team.size())
      score += own[first + i] * queries.row<float>(row)[first + i];
    score = team.sum(score) / sqrtf(static_cast<float>(width()));
    const float gate = sigmoid(score == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(score), 1e-6F)), score));
    for (int i = team.rank(); i < width(); i += team.size())
      gated.row<float>(row)[first + i] = gate * own[queries.cols + i];
  }
};

// streams += gated + SiLU(a dilated causal convolution of the raw inputs). One item is a Piece of `streams`.
struct NgramConvOp {
  Recurrence pass;
  const float* filters;  // [tokens back / dilation][channel]
  int dilation;
  Matrix gated;
  Matrix streams;

  int items() const { return Piece::count(streams); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(streams, item);
    if (pass.batch.rows[row].run < 0) return;
    const RecentTokens recent(pass, row);
    for (int col = first + team.rank(); col < end; col += team.size()) {
      float sum = 0;
      for (int back = 0; back < kMaxShortConvSpan && recent.tokens[back] != nullptr; back += dilation)
        sum += filters[back / dilation * streams.cols + col] * recent.tokens[back][col];
      streams.row<float>(row)[col] += gated.row<float>(row)[col] + sum * sigmoid(sum);
      recent.keep(col);
    }
  }
};

}  // namespace forerun
