#include "schedule/chunk_sizer.h"

#include <algorithm>

#include "backend/backend.h"

namespace forerun {
namespace {

constexpr double kPauseSeconds = 0.07;  // a stream should pause for under 100 ms, and predictions err
constexpr double kIdleSeconds = 0.2;    // with no stream to hold up, a round only delays new requests
// A chunk keeps at least this share of the usual chunk's prefill speed, even if the pause is then longer.
constexpr double kLeastEfficiency = 0.75;
// The sizes up to the usual chunk. With the defaults, each is a whole number of matmul tiles.
constexpr int kSizes = 16;
constexpr double kLargeError = 2;  // as a factor

RoundWork round_of(const ForwardWork& work) {
  const double context = work.scores / work.rows;
  return {.context = context, .seqs = work.keys / context, .rows = work.rows};
}

}  // namespace

int ChunkSizer::rows(const ForwardWork& decoding, int cached) const {
  const bool is_idle = decoding.rows == 0;
  if (!costs_.is_measured()) return is_idle ? usual_rows_ : ceil_div(usual_rows_, 4);
  const auto seconds = [&](int rows) { return costs_.predict(round_of(decoding.with_chunk(rows, cached))); };
  const auto others = static_cast<int>(decoding.rows);
  for (int total = most_rows_ / kLargeChunkStep * kLargeChunkStep; total - others > usual_rows_;
       total -= kLargeChunkStep) {
    if (seconds(total - others) <= (is_idle ? kIdleSeconds : kPauseSeconds)) return total - others;
  }
  if (is_idle) return usual_rows_;
  const double least_speed = kLeastEfficiency * usual_rows_ / seconds(usual_rows_);
  const int step = ceil_div(usual_rows_, kSizes);
  int rows = usual_rows_;
  while (rows > step && seconds(rows) > kPauseSeconds && (rows - step) / seconds(rows - step) >= least_speed)
    rows -= step;
  return rows;
}

void ChunkSizer::learn(const ForwardWork& work, double seconds) {
  const double error = costs_.is_measured() ? seconds / costs_.predict(round_of(work)) : 1;
  // A cost model takes its scale from its first round, and then changes slowly. If that round was not
  // typical, start again.
  const bool is_far_off =
      std::min(error, last_error_) > kLargeError || std::max(error, last_error_) < 1 / kLargeError;
  if (is_far_off) costs_ = CostModel(hints_, {});
  last_error_ = is_far_off ? 1 : error;
  costs_.learn(round_of(work), seconds);
}

}  // namespace forerun
