#pragma once

#include "ops/interop/paging.h"

// Ops that prepare the inputs of a drafter such as EAGLE. After verification, it runs the target's committed
// rows, each paired with the token that followed it.
namespace forerun::interop {

struct TargetRows {
  Stack stack;
  DeviceSpan<Token> tokens;
  DeviceSpan<Token> next_tokens;  // what follows each request's last committed row
};

// The committed rows, packed end to end. Padding has source row 0 and token 0, so it is safe to gather.
struct KeptRows {
  DeviceSpan<int> sources;
  DeviceSpan<Token> tokens;
  DeviceSpan<int> starts;
  DeviceSpan<int> last_rows;

  // Keeps rows node_of(0) to node_of(count - 1), and calls more(output row, step). Padding has step -1.
  HOST_DEVICE void keep(auto& team, const Item& item, const TargetRows& target, int count, auto node_of,
                        auto more) const {
    const int i = item.index;
    const int start = target.stack.start(i);
    const int rows = target.stack.rows(i);
    const auto source = [&](int step) { return start + clamp(node_of(step), 0, rows - 1); };
    const int places = target.stack.places(i);
    for (int step = team.rank(); step < places; step += team.size()) {
      const int place = item.stacked(step, count, start, sources.size);
      if (!is_index(place, sources.size)) continue;
      const bool is_kept = step < count;
      sources[place] = is_kept ? source(step) : 0;
      tokens[place] = step + 1 < count ? target.tokens[source(step + 1)]
                      : is_kept        ? target.next_tokens[i]
                                       : 0;
      more(place, is_kept ? step : -1);
    }
    if (team.rank() != 0) return;
    if (i == 0) starts[0] = 0;
    starts[i + 1] = item.first_row + count;
    last_rows[i] = greater(item.first_row + count - 1, 0);
  }
};

// Gathers a drafter's inputs from the committed rows of prefill chunks and trees. One item is a request.
struct CatchUpOp {
  TargetRows target;
  DeviceSpan<bool> is_prompt;
  Grid<int> path;
  DeviceSpan<int> counts;
  Paging paging;
  KeptRows kept;
  DeviceSpan<int> positions;
  DeviceSpan<int> cells;

  int items() const { return counts.size; }
  HOST_DEVICE int rows(int i) const {
    const int all = target.stack.rows(i);
    return is_prompt[i] ? all : clamp(counts[i], 0, lesser(all, path.cols));
  }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    kept.keep(
        team, item, target, rows(i), [&](int step) { return is_prompt[i] ? step : path[i][step]; },
        [&](int place, int step) {
          positions[place] = paging.position(i, step);
          cells[place] = paging.cell(i, step);
        });
  }
};

// The result of verifying draft chains. A request without drafts keeps every row.
struct VerifiedChains {
  TargetRows target;
  DeviceSpan<int> draft_ends;  // inclusive prefix sum of the requests' draft counts
  DeviceSpan<int> counts;      // tokens that each request emitted

  HOST_DEVICE int kept(int i) const {
    const int rows = target.stack.rows(i);
    const std::int64_t drafts = std::int64_t{draft_ends[i]} - (i > 0 ? draft_ends[i - 1] : 0);
    const std::int64_t rejected = drafts > 0 ? drafts + 1 - counts[i] : 0;
    return rows - static_cast<int>(greater<std::int64_t>(lesser<std::int64_t>(rejected, rows - 1), 0));
  }
};

// Packs the rows of verified chains without the rejected ones. One item is a request.
struct DropRejectedOp {
  VerifiedChains chains;
  KeptRows kept;

  int items() const { return chains.counts.size; }
  HOST_DEVICE int rows(int i) const { return chains.kept(i); }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    kept.keep(team, item, chains.target, rows(item.index), [](int step) { return step; }, [](int, int) {});
  }
};

// Shifts the tokens of verified chains by one for a drafter. Rejected rows stay in place as padding, which
// the causal mask hides. One item is a request.
struct PadRejectedOp {
  VerifiedChains chains;
  DeviceSpan<Token> tokens;
  DeviceSpan<int> last_rows;

  int items() const { return last_rows.size; }

  HOST_DEVICE void operator()(auto& team, const Item& item) const {
    const int i = item.index;
    const TargetRows& target = chains.target;
    const int start = target.stack.start(i);
    const int last = start + chains.kept(i) - 1;
    const int end = start + target.stack.places(i);
    for (int row = start + team.rank(); row < end; row += team.size())
      tokens[row] = row < last ? target.tokens[row + 1] : row == last ? target.next_tokens[i] : 0;
    if (team.rank() == 0) last_rows[i] = greater(last, 0);
  }
};

}  // namespace forerun::interop
