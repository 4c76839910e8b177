#pragma once

#include "state/recurrent_state.h"

// The gated delta rule over a pass's rows. It takes one token at a time in prefill, in a tree and in a
// commit, so all three give the same bits.
namespace forerun {

struct DeltaRuleOp {
  Recurrence pass;
  Matrix out;  // unused in a commit

  int strips() const { return pass.layers * pass.batch.runs.size * pass.cache.shape.strips(); }
};

// Runs the delta rule for one strip of one sequence and layer. `Strip` is a back end's working copy of the
// state, with start_from() (null means zeros), restart(), step(), steps() and store().
template <class Strip>
class Scan {
 public:
  HOST_DEVICE Scan(const DeltaRuleOp& op, int item, Strip& strip)
      : op_(op),
        pass_(op.pass),
        shape_(pass_.cache.shape),
        strip_(strip),
        piece_(item % shape_.strips()),
        index_(item / shape_.strips() % pass_.batch.runs.size),
        layer_(pass_.first_layer + item / shape_.strips() / pass_.batch.runs.size),
        run_(pass_.batch.runs[index_]),
        head_(piece_ / (shape_.strips() / shape_.value_heads)),
        col_(head_ * shape_.value_width + piece_ % (shape_.strips() / shape_.value_heads) * kStripCols),
        query_(head_ / (shape_.value_heads / shape_.key_heads) * shape_.key_width) {}

  HOST_DEVICE void operator()() const {
    const int tokens = pass_.settling(index_);
    if (tokens == 0 && (pass_.is_commit() || run_.rows == 0)) return;
    strip_.start_from(run_.cached > 0 ? in(pass_.cache.of_slot(run_.slot, layer_)) : nullptr);
    tokens > 0 ? settle(tokens) : walk_tree();
  }

 private:
  HOST_DEVICE float* in(float* state) const { return state + piece_ * shape_.strip_floats(); }

  // `row` gets the output, unless it is -1.
  HOST_DEVICE DeltaStep step_of(const float* mixed, int row) const {
    return {mixed + query_,
            mixed + shape_.keys() + query_,
            mixed + 2 * shape_.keys() + col_,
            mixed + shape_.channels() + 2 * head_,
            shape_.key_width,
            lesser((head_ + 1) * shape_.value_width - col_, int{kStripCols}),
            row >= 0 ? op_.out.template row<float>(row) + col_ : nullptr};
  }

  HOST_DEVICE void settle(int tokens) const {
    const DeviceSpan<SnapshotPoint> snapshot_points = pass_.snapshot_points_of(run_);
    const auto settled = [&](int token) {
      if (pass_.is_commit()) return step_of(pass_.raw_of(layer_, index_, token) + shape_.channels(), -1);
      return step_of(pass_.mixed.template row<float>(run_.first_row + token), run_.first_row + token);
    };
    for (int done = 0; done < tokens;) {
      SnapshotPoint next{run_.cached + tokens, -1};
      for (int i = 0; i < snapshot_points.size; ++i) {
        if (snapshot_points[i].length > run_.cached + done && snapshot_points[i].length <= next.length)
          next = snapshot_points[i];
      }
      strip_.steps(done, next.length - run_.cached, settled);
      if (next.snapshot >= 0) strip_.store(in(pass_.cache.of_snapshot(next.snapshot, layer_)));
      done = next.length - run_.cached;
    }
    strip_.store(in(pass_.cache.of_slot(run_.slot, layer_)));
  }

  // Depth-first walk. After a leaf it restarts from the slot's state, and replays the next node's ancestors.
  HOST_DEVICE void walk_tree() const {
    const int first = pass_.batch.ancestry.first + run_.first_row;
    const DeviceSpan<int> parents = pass_.batch.ancestry.parents;
    std::uint64_t inner = 0;
    for (int node = 0; node < run_.rows; ++node) {
      if (parents[first + node] >= first) inner |= std::uint64_t{1} << (parents[first + node] - first);
    }
    std::uint64_t done = 0;
    for (int count = 0, node = 0; count < run_.rows; ++count) {
      const int last = node;
      node = count > 0 && (inner >> last & 1) != 0 ? last + 1 : run_.rows;
      while (node < run_.rows && parents[first + node] != first + last) ++node;
      int path[kMaxNodes];
      int depth = 0;
      if (node >= run_.rows) {
        for (node = 0; (done >> node & 1) != 0;) ++node;
        for (int above = parents[first + node]; above >= 0; above = parents[above]) path[++depth] = above;
        if (count > 0) strip_.restart();
      }
      path[0] = first + node;
      for (; depth >= 0; --depth)
        strip_.step(
            step_of(pass_.pending_mixed(layer_, path[depth]), depth == 0 ? run_.first_row + node : -1));
      done |= std::uint64_t{1} << node;
    }
  }

  const DeltaRuleOp& op_;
  const Recurrence& pass_;
  const DeltaShape& shape_;
  Strip& strip_;
  int piece_;
  int index_;
  int layer_;
  SequenceRows run_;
  int head_;
  int col_;    // the strip's first column among the values of all heads
  int query_;  // the offset of this head's query and key
};

}  // namespace forerun
