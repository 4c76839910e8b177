#pragma once

#include <cstdint>

#include "base/views.h"

namespace forerun {

// Ops with parallel loops are written once, for a *team* of threads that all make the same calls. On a GPU
// the team is a warp, a thread block or a thread block cluster. SoloTeam, a single thread, documents the
// interface.
struct SoloTeam {
  static constexpr int kLoadsInFlight = 1;  // see map_range()

  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  // The maximum over all threads. Also a barrier.
  static std::uint64_t max(std::uint64_t value) { return value; }
  // The sum over all threads, with the same bits in each. Also a barrier.
  static float sum(float value) { return value; }
  // Exclusive prefix sum by rank. `total` gets the sum over all threads. Also a barrier.
  static std::uint64_t sum_before(std::uint64_t value, std::uint64_t& total) {
    total = value;
    return 0;
  }
  // Atomic add. Returns the old value.
  template <class T>
  static T add(T* target, T value) {
    const T old = *target;
    *target = old + value;
    return old;
  }

  // Atomic maximum.
  static void raise(std::uint32_t* target, std::uint32_t value) { *target = greater(*target, value); }

  // A ReadsAhead op calls this before it touches anything that earlier ops of its pass write.
  static void await_inputs() {}
  // Brings values into a GPU's L1 cache. They must be final: weights, or inputs after await_inputs().
  static void prefetch(const float* /*values*/, int /*count*/) {}

  // A GPU may give a row of logits to a cluster of thread blocks. Each block() is a team itself, with its own
  // copy of the shared data. of_first_block() returns the first block's copy.
  SoloTeam& block() { return *this; }
  static bool in_first_block() { return true; }
  template <class T>
  static T& of_first_block(T& own) {
    return own;
  }

  // Calls visit(logit, token) for this thread's part, in ascending order.
  static void for_each(const float* logits, int count, auto visit) {
    for (int token = 0; token < count; ++token) visit(logits[token], token);
  }
  static void add_to(float* sums, const float* logits, int count) {
    for (int token = 0; token < count; ++token) sums[token] += logits[token];
  }
};

// An op that reads the batch and its weights while earlier GPU kernels still run (programmatic dependent
// launch).
template <class T>
concept ReadsAhead = T::kReadsAhead;

// An op whose runs_in_warps() chooses a warp as its team on a GPU, in place of a thread block. The order of a
// team's sums depends on the team, so an op with such sums must choose by shape alone, never by batch size.
template <class T>
concept MayRunInWarps = requires(const T& op) { op.runs_in_warps(); };
// From this many small items on, blocks would take longer to start than to run.
constexpr int kManyItems = 2048;

// An op that `forerun bench --profile` counts as bookkeeping, and not with the layers.
template <class T>
concept IsBookkeeping = T::kIsBookkeeping;

// Calls use(i, read(i)) for this thread's share of a range. A GPU thread makes several reads before it uses
// the first, since it would otherwise wait for the memory each time.
template <class Team>
HOST_DEVICE void map_range(Team& team, int first, int end, auto read, auto use) {
  constexpr int kAtOnce = Team::kLoadsInFlight;
  for (int i = first + team.rank(); i < end; i += kAtOnce * team.size()) {
    decltype(read(i)) values[kAtOnce]{read(i)};
    for (int k = 1; k < kAtOnce; ++k) values[k] = read(lesser(i + k * team.size(), end - 1));
    use(i, values[0]);
    for (int k = 1; k < kAtOnce; ++k) {
      if (i + k * team.size() < end) use(i + k * team.size(), values[k]);
    }
  }
}

// One thread's contiguous share of `count` items.
struct ThreadRange {
  int first;
  int end;

  HOST_DEVICE ThreadRange(const auto& team, int count)
      : first(lesser(ceil_div(count, team.size()) * team.rank(), count)),
        end(lesser(first + ceil_div(count, team.size()), count)) {}
};

// Up to kCols columns of one matrix row, which a GPU's team covers with one element per thread.
struct Piece {
  static constexpr int kCols = 256;

  int row;
  int first;
  int end;

  static int count(Matrix matrix) { return matrix.rows * ceil_div(matrix.cols, kCols); }

  HOST_DEVICE Piece(Matrix matrix, int index)
      : row(index / ceil_div(matrix.cols, kCols)),
        first(index % ceil_div(matrix.cols, kCols) * kCols),
        end(lesser(first + kCols, matrix.cols)) {}
};

}  // namespace forerun
