#pragma once

#include "forerun/token.h"
#include "ops/interop/items.h"

// Ops on trees in TensorRT-LLM's format: a row for each path from the root to a leaf, padded with -1.
namespace forerun::interop {

struct PathTree {
  DeviceSpan<int> parents;
  DeviceSpan<int> depths;  // -1 for a node that is on no path
  DeviceSpan<int> spare;   // zeroed scratch for the caller

  static constexpr int kWordsPerNode = 3;

  HOST_DEVICE PathTree(auto& team, Grid<int> paths, int nodes, const Item& item)
      : parents(item.scratch_part(0, nodes)),
        depths(item.scratch_part(1, nodes)),
        spare(item.scratch_part(2, nodes)) {
    for (int node = team.rank(); node < nodes; node += team.size()) {
      parents[node] = depths[node] = -1;
      spare[node] = 0;
    }
    team.sync();
    for (int row = team.rank(); row < paths.rows; row += team.size()) {
      for (int depth = 0, above = -1; depth < paths.cols; ++depth) {
        const int node = paths[row][depth];
        if (node <= above || node >= nodes) break;
        parents[node] = above;
        depths[node] = depth;
        above = node;
      }
    }
    team.sync();
  }

  // Writes a tree attention mask: sets bit_of(n) for the node and its ancestors. bit_of must increase with
  // the node; a negative result means no bit.
  HOST_DEVICE void write_mask(DeviceSpan<std::uint32_t> mask, int node, auto bit_of) const {
    for (int word = mask.size - 1; word >= 0; --word) {
      std::uint32_t bits = 0;
      for (; node >= 0 && bit_of(node) >= 32 * word; node = parents[node]) bits |= 1U << bit_of(node) % 32;
      mask[word] = bits;
    }
  }
};

// Converts paths to attention masks, position offsets, parents and child counts. One item is a request.
struct LayOutTreesOp {
  Grids<int> paths;
  Grids<std::uint32_t> masks;
  Grid<int> offsets;
  Grid<int> parents;
  Grid<std::int8_t> leaves;
  Grids<int> children;  // child counts: [request][depth][non-leaf node of that depth]
  DeviceSpan<int> sizes;

  int items() const { return paths.count; }
  HOST_DEVICE int scratch_words() const { return PathTree::kWordsPerNode * offsets.cols; }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    const int nodes = offsets.cols;
    const PathTree tree(team, paths[i], nodes, item);
    const Grid<int> levels = children[i];
    for (int k = team.rank(); k < levels.rows * levels.cols; k += team.size()) levels.data[k] = 0;
    int size = 0;
    for (int node = team.rank(); node < nodes; node += team.size()) {
      const bool exists = tree.depths[node] >= 0;
      if (exists) size = node + 1;
      if (tree.parents[node] >= 0)
        team.add(reinterpret_cast<std::uint32_t*>(&tree.spare[tree.parents[node]]), 1U);
      tree.write_mask(masks[i][node], exists ? node : -1, [](int own) { return own; });
      offsets[i][node] = greater(tree.depths[node], 0);
      parents[i][node] = tree.parents[node];
    }
    size = static_cast<int>(team.max(size));
    if (team.rank() == 0) sizes[i] = size;

    for (int node = team.rank(); node < nodes; node += team.size()) {
      leaves[i][node] = tree.spare[node] == 0 ? 1 : 0;
      const int depth = tree.depths[node];
      if (tree.spare[node] == 0 || !is_index(depth, levels.rows)) continue;
      int place = 0;
      for (int other = 0; other < node; ++other)
        place += static_cast<int>(tree.depths[other] == depth) & static_cast<int>(tree.spare[other] > 0);
      if (place < levels.cols) levels[depth][place] = tree.spare[node];
    }
  }
};

// Lays out a drafter's pass over the non-leaf nodes of depth `level` and their ancestors, without the root.
// One item is a request.
struct LayOutLevelOp {
  Grids<int> paths;
  Grid<Token> drafts;  // node j has entry j - 1
  int level;
  Grid<int> nodes;
  Grid<Token> tokens;
  Grid<int> parents;
  Grid<int> offsets;
  Grids<std::uint32_t> masks;
  DeviceSpan<int> sizes;

  int items() const { return paths.count; }
  HOST_DEVICE int scratch_words() const { return PathTree::kWordsPerNode * nodes.cols; }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    const PathTree tree(team, paths[i], nodes.cols, item);
    const DeviceSpan<int> row_of = tree.spare;
    for (int node = team.rank(); node < nodes.cols; node += team.size()) {
      if (tree.depths[node] != level + 1) continue;
      for (int above = tree.parents[node]; above > 0; above = tree.parents[above]) row_of[above] = 1;
    }
    team.sync();
    const ThreadRange own(team, nodes.cols);
    std::uint64_t chosen = 0;
    for (int node = own.first; node < own.end; ++node) chosen += row_of[node];
    std::uint64_t total = 0;
    auto next = static_cast<int>(team.sum_before(chosen, total));
    for (int node = own.first; node < own.end; ++node) row_of[node] = row_of[node] != 0 ? next++ : -1;
    team.sync();

    const auto write = [&](int row, int node) {
      nodes[i][row] = node;
      tokens[i][row] = node > 0 ? drafts[i][node - 1] : 0;
      parents[i][row] = node > 0 ? tree.parents[node] : 0;
      offsets[i][row] = node > 0 ? tree.depths[node] - 1 : 0;
      tree.write_mask(masks[i][row], node, [row_of](int above) { return row_of[above]; });
    };
    const auto size = static_cast<int>(total);
    for (int k = team.rank(); k < nodes.cols; k += team.size()) {
      if (row_of[k] >= 0) write(row_of[k], k);
      if (k >= size) write(k, -1);
    }
    if (team.rank() == 0) sizes[i] = size;
  }
};

// Packs the padded per-slot rows of `table` end to end. One item is a request.
struct PackSlotsOp {
  Grids<int> table;
  DeviceSpan<int> sizes;
  DeviceSpan<int> slots;
  int fill;
  Grid<int> packed;
  DeviceSpan<int> starts;

  int items() const { return slots.size; }
  HOST_DEVICE int rows(int i) const {
    return is_index(slots[i], sizes.size) ? clamp(sizes[slots[i]], 0, table.rows) : 0;
  }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    const int count = rows(i);
    for (int k = team.rank(); k < table.rows * table.cols; k += team.size()) {
      const int row = k / table.cols;
      packed[item.stacked(row, count, i * table.rows, packed.rows)][k % table.cols] =
          row < count ? table[slots[i]].data[k] : fill;
    }
    if (team.rank() != 0) return;
    if (i == 0) starts[0] = 0;
    starts[i + 1] = item.first_row + count;
  }
};

}  // namespace forerun::interop
