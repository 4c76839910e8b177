#pragma once

#include "ops/interop/items.h"
#include "state/draft_tree.h"
#include "state/sequences.h"

namespace forerun::interop {

// Follows the target's tokens down a draft tree, or a chain if there are no parents. One item is a request.
struct VerifyOp {
  Grid<Token> drafts;  // node j has entry j - 1
  Grid<int> parents;
  DeviceSpan<int> draft_counts;  // optional; by default every tree is full
  Grid<Token> targets;
  Grid<Token> tokens;
  Grid<int> path;
  DeviceSpan<int> counts;

  int items() const { return targets.rows; }
  HOST_DEVICE int scratch_words() const { return 3 * targets.cols; }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    const int nodes = targets.cols;
    // One thread walks the tree, so the team first copies it to the scratch, which is much faster to read.
    const DeviceSpan<int> above = item.scratch_part(0, nodes);
    const DeviceSpan<Token> drafted = item.scratch_part(1, nodes);
    const DeviceSpan<Token> picked = item.scratch_part(2, nodes);
    const int size = draft_counts.data != nullptr ? clamp(draft_counts[i], 0, nodes - 1) + 1 : nodes;
    for (int node = team.rank(); node < nodes; node += team.size()) {
      above[node] = parents.data != nullptr ? parents[i][node] : node - 1;
      drafted[node] = node > 0 ? drafts[i][node - 1] : 0;
      picked[node] = targets[i][node];
    }
    for (int step = team.rank(); step < path.cols; step += team.size()) tokens[i][step] = path[i][step] = -1;
    team.sync();
    if (team.rank() != 0) return;
    int count = 0;
    for (int node = 0; node >= 0 && count < path.cols; ++count) {
      path[i][count] = node;
      tokens[i][count] = picked[node];
      node = find_child(above.data, drafted.data, size, node, picked[node]);
    }
    counts[i] = count;
  }
};

// Cuts the emitted tokens after the first that ends the request: EOS, a stop token or the length limit. One
// item is a request.
struct TruncateOp {
  Grid<Token> tokens;
  DeviceSpan<int> emitted;
  DeviceSpan<int> room;
  DeviceSpan<Token> eos_tokens;
  DeviceSpan<bool> ignore_eos;
  Grid<Token> stop_tokens;
  DeviceSpan<int> counts;
  DeviceSpan<Finish> finishes;

  int items() const { return tokens.rows; }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    const int count = clamp(lesser(emitted[i], room[i]), 0, tokens.cols);
    const DeviceSpan<Token> ends =
        ignore_eos.data != nullptr && ignore_eos[i] ? eos_tokens.first(0) : eos_tokens;
    std::uint64_t first = 0;  // packs the number of tokens from the first finish on, and its reason
    for (int step = team.rank(); step < count; step += team.size()) {
      Finish finish = finish_after(tokens[i][step], ends, step + 1, room[i]);
      if (finish != Finish::kStop) finish = finish_after(tokens[i][step], stop_tokens[i], step + 1, room[i]);
      if (finish != Finish::kNone)
        first = greater(first, std::uint64_t{4} * (count - step) + static_cast<int>(finish));
    }
    first = team.max(first);
    if (team.rank() != 0) return;
    counts[i] = first > 0 ? count + 1 - static_cast<int>(first / 4) : count;
    finishes[i] = room[i] <= 0 ? Finish::kLength : static_cast<Finish>(first % 4);
  }
};

}  // namespace forerun::interop
