#pragma once

#include <cstdint>

#include "base/views.h"
#include "ops/team.h"

// The ops behind forerun.ops work on other engines' layouts. Each has items(), usually requests, and every
// item gets a team of threads. The host cannot validate the indices that they read, so they must check bounds
// themselves.
namespace forerun::interop {

// A 2-D array. `data` is null for an optional argument that was left out.
template <class T>
struct Grid {
  T* data = nullptr;
  int rows = 0;
  int cols = 0;

  HOST_DEVICE DeviceSpan<T> operator[](int row) const { return DeviceTable<T>{data, cols}[row]; }
};

template <class T>
struct Grids {
  T* data = nullptr;
  int count = 0;
  int rows = 0;
  int cols = 0;

  HOST_DEVICE Grid<T> operator[](int i) const { return {data + std::int64_t{i} * rows * cols, rows, cols}; }
};

HOST_DEVICE constexpr int clamp(int value, int low, int high) { return greater(lesser(value, high), low); }
HOST_DEVICE constexpr bool is_index(int value, int size) { return value >= 0 && value < size; }

struct Item {
  int index;
  int first_row;            // for an op with rows(item): the sum of the earlier items' rows
  DeviceSpan<int> scratch;  // for an op with scratch_words()

  HOST_DEVICE DeviceSpan<int> scratch_part(int part, int size) const { return {&scratch[part * size], size}; }

  // The index of this item's k-th entry in a packed output of `all` entries. The item has `rows` real rows,
  // and its entries start at `own` in the padded layout. Padding fills the output from its end, so no item
  // needs the total.
  HOST_DEVICE int stacked(int k, int rows, int own, int all) const {
    return k < rows ? first_row + k : all - 1 - (own - first_row) - (k - rows);
  }
};

template <class T>
concept StacksRows = requires(const T& op) { op.rows(0); };

// An op that scans logits gets the same teams as SampleOp, and a SampleWorkspace in place of an Item.
template <class T>
concept ScansVocabulary = requires(const T& op) { op.vocabulary(); };

template <class T>
HOST_DEVICE int scratch_words_of(const T& op) {
  if constexpr (requires { op.scratch_words(); }) {
    return op.scratch_words();
  } else {
    return 0;
  }
}

// Runs the items from `begin` to `end`. Each team sums the rows of the earlier items itself, which on a GPU
// is quicker than a separate prefix-sum kernel.
template <class Team, class T>
HOST_DEVICE void run_items(Team& team, const T& op, int begin, int end, DeviceSpan<int> scratch) {
  std::uint64_t before = 0;
  if constexpr (StacksRows<T>) {
    std::uint64_t own = 0;
    for (int i = team.rank(); i < begin; i += team.size()) own += op.rows(i);
    team.sum_before(own, before);
  }
  for (int i = begin; i < end; ++i) {
    op(team, Item{i, static_cast<int>(lesser<std::uint64_t>(before, 1 << 30)), scratch});
    if constexpr (StacksRows<T>) before += op.rows(i);
  }
}

}  // namespace forerun::interop
