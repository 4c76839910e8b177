#include "schedule/chunk_sizer.h"

#include <algorithm>

namespace forerun {
namespace {

constexpr double kPauseSeconds = 0.07;  // a stream should pause for under 100 ms, and predictions err
// A chunk keeps at least this share of the largest chunk's prefill speed, even if the pause is then longer.
constexpr double kLeastEfficiency = 0.75;
constexpr int kSizes = 16;  // with the default largest chunks, every size is a whole number of matmul tiles

RoundWork round_of(const ForwardWork& work) {
  const double context = work.scores / work.rows;
  return {.context = context, .seqs = work.keys / context, .rows = work.rows};
}

}  // namespace

int ChunkSizer::rows(const ForwardWork& decoding, int cached) const {
  if (decoding.rows == 0) return most_rows_;
  if (!costs_.is_measured()) return ceil_div(most_rows_, 4);
  const auto seconds = [&](int rows) { return costs_.predict(round_of(decoding.with_chunk(rows, cached))); };
  const double least_speed = kLeastEfficiency * most_rows_ / seconds(most_rows_);
  const int step = ceil_div(most_rows_, kSizes);
  int rows = most_rows_;
  while (rows > step && seconds(rows) > kPauseSeconds && (rows - step) / seconds(rows - step) >= least_speed)
    rows -= step;
  return rows;
}

void ChunkSizer::learn(const ForwardWork& work, double seconds) { costs_.learn(round_of(work), seconds); }

}  // namespace forerun
