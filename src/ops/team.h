#pragma once

#include <cstdint>

#include "base/views.h"

namespace forerun {

// Steps that scan a vocabulary or a context are written once, for a team of threads that all make the same
// calls. On a GPU the team is a thread block or a cluster; this is the team of one.
struct SoloTeam {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  // The largest of the members' values. Also a barrier.
  static std::uint64_t max(std::uint64_t value) { return value; }
  // Every member gets the same bits. Also a barrier.
  static float sum(float value) { return value; }
  // The sum of the values of lower ranks, and of all in `total`. Also a barrier.
  static std::uint64_t sum_before(std::uint64_t value, std::uint64_t& total) {
    total = value;
    return 0;
  }
  // Atomic. Returns the old value.
  template <class T>
  static T add(T* target, T value) {
    const T old = *target;
    *target = old + value;
    return old;
  }

  // Atomic maximum.
  static void raise(std::uint32_t* target, std::uint32_t value) { *target = greater(*target, value); }

  // A step that is ReadsAhead calls this before it touches what the ops of its pass write.
  static void await_inputs() {}

  // A GPU may give a row of logits to several thread blocks. Each of these squads has its own copy of what
  // the team shares, and is a team itself.
  SoloTeam& squad() { return *this; }
  static bool in_first_squad() { return true; }
  template <class T>
  static T& first_squads(T& own) {
    return own;
  }

  // Calls visit(logit, token) for this member's part, in ascending order.
  template <class Visit>
  static void for_each(const float* logits, int count, Visit visit) {
    for (int token = 0; token < count; ++token) visit(logits[token], token);
  }
  static void add_to(float* sums, const float* logits, int count) {
    for (int token = 0; token < count; ++token) sums[token] += logits[token];
  }
};

// On a GPU, such a step reads the batch and its weights while the ops before it still run.
template <class T>
concept ReadsAhead = T::kReadsAhead;

// Its items are no wider than a head, so a smaller team serves.
template <class T>
concept ByHead = T::kByHead;
// `forerun bench --profile` counts such an op as bookkeeping, and not with the layers.
template <class T>
concept IsBookkeeping = T::kIsBookkeeping;

// A member's part of `count` items, when each takes consecutive ones.
struct Share {
  int first;
  int end;

  template <class Team>
  HOST_DEVICE Share(const Team& team, int count)
      : first(lesser(ceil_div(count, team.size()) * team.rank(), count)),
        end(lesser(first + ceil_div(count, team.size()), count)) {}
};

// A part of a matrix's row, small enough that a GPU's team takes it in one step.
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
