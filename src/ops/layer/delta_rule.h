#pragma once

#include "state/recurrent_state.h"

// The gated delta rule over a pass's rows, in the chunked form. Chunks are fixed by position, and a token's
// result depends only on the state before its chunk and on the chunk's tokens up to itself. So a prompt, a
// tree and a plain step give the same bits. DeltaChunk has the formulas.
namespace forerun {

struct DeltaRuleOp {
  Recurrence pass;
  Matrix out;  // each head is padded to value_stride(); unused in a commit

  int sequences() const { return pass.layers * pass.batch.runs.size; }  // of all layers
};

// Iterates over the chunks of one sequence in one layer. Settled tokens form one *path*. A tree has a path
// from the root to each leaf, and several workers can share those. A path begins with the earlier tokens of
// the open chunk.
class DeltaWalk {
 public:
  struct Token {
    const float* mixed;
    int row;  // gets the output; -1 for a token of an earlier pass, which may lack its queries
  };

  HOST_DEVICE DeltaWalk(const Recurrence& pass, int sequence, int worker = 0, int workers = 1)
      : pass_(pass),
        index_(sequence % pass.batch.runs.size),
        layer_(pass.first_layer + sequence / pass.batch.runs.size),
        run_(pass.batch.runs[index_]) {
    if (pass.is_commit() || pass.is_settled(run_)) {
      const int end = run_.cached + pass.settling(index_);
      if (worker == 0 && end > run_.cached) enter(run_.cached, pass.is_commit() ? chunk_start(end) : end);
      return;
    }
    list_leaves(worker, workers);
    next_path();
  }

  HOST_DEVICE bool goes_on() const { return start_ < end_; }
  HOST_DEVICE void advance(int chunks = 1) {
    start_ += chunks * kDeltaChunk;
    restarts_ = false;
    if (!goes_on()) next_path();
  }

  // The layer's state before the first chunk. Null means zeros.
  HOST_DEVICE const float* first_state() const { return cached_ >= kDeltaChunk ? state() : nullptr; }
  // Whether this chunk starts from first_state() again, after another path has folded chunks into it.
  HOST_DEVICE bool restarts() const { return restarts_; }
  HOST_DEVICE int count() const { return lesser(end_ - start_, int{kDeltaChunk}); }
  // Whether the state after this chunk is needed.
  HOST_DEVICE bool folds() const { return start_ + kDeltaChunk + (leaf_ >= 0 ? 1 : 0) <= end_; }

  // The two places that may want the state after this chunk: the slot, and a snapshot. Either may be null.
  HOST_DEVICE float* slot_state() const {
    return leaf_ < 0 && start_ + kDeltaChunk == chunk_start(end_) ? state() : nullptr;
  }
  HOST_DEVICE float* snapshot_state() const {
    const DeviceSpan<SnapshotPoint> points = pass_.snapshot_points_of(run_);
    float* found = nullptr;
    for (int i = 0; i < points.size; ++i) {
      if (points[i].length == start_ + kDeltaChunk && folds())
        found = pass_.cache.of_snapshot(points[i].snapshot, layer_);
    }
    return found;
  }

  // How many following chunks are full and store no state, so that the caller can just advance its row
  // pointer.
  HOST_DEVICE int chunks_alike() const {
    if (leaf_ >= 0 || pass_.is_commit() || start_ < cached_) return 0;
    const DeviceSpan<SnapshotPoint> points = pass_.snapshot_points_of(run_);
    int next_store = chunk_start(end_);
    for (int i = 0; i < points.size; ++i) {
      if (points[i].length > start_) next_store = lesser(next_store, points[i].length);
    }
    return greater((next_store - start_) / kDeltaChunk - 2, 0);  // neither this one nor the one that stores
  }

  HOST_DEVICE Token token(int i) const {
    const int position = start_ + i;
    if (position < cached_) return {state() + pass_.cache.shape.open_chunk_at(position), -1};
    if (leaf_ < 0) {
      const int token = position - cached_;
      return {pass_.inputs_of(layer_, index_, token).mixed, pass_.is_commit() ? -1 : run_.first_row + token};
    }
    const Ancestry& ancestry = pass_.batch.ancestry;
    int entry = leaf_;
    for (int above = end_ - 1; above > position; --above) entry = ancestry.parents[entry];
    return {pass_.pending_mixed(layer_, entry), greater(entry - ancestry.first, -1)};
  }

 private:
  HOST_DEVICE float* state() const { return pass_.cache.of_slot(run_.slot, layer_); }

  HOST_DEVICE void enter(int cached, int end) {
    cached_ = cached;
    start_ = chunk_start(cached);
    end_ = end;
  }

  HOST_DEVICE void list_leaves(int worker, int workers) {
    const int first = pass_.batch.ancestry.first + run_.first_row;
    std::uint64_t others = 0;
    for (int node = 0; node < run_.rows; ++node) {
      const int parent = pass_.batch.ancestry.parents[first + node];
      if (parent >= first) others |= std::uint64_t{1} << (parent - first);
      if (pass_.batch.rows[run_.first_row + node].run < 0) others |= std::uint64_t{1} << node;
    }
    for (int node = 0, turn = 0; node < run_.rows; ++node) {
      if ((others >> node & 1) != 0) continue;
      if (turn == worker) leaves_ |= std::uint64_t{1} << node;
      turn = turn + 1 < workers ? turn + 1 : 0;
    }
  }

  // A drafter's run.cached may not match its state, so the state's length comes from the leaf's position and
  // the path's length.
  HOST_DEVICE void next_path() {
    if (leaves_ == 0) return;
    while ((leaves_ >> node_ & 1) == 0) ++node_;
    leaves_ &= leaves_ - 1;
    const int row = run_.first_row + node_;
    restarts_ = end_ > chunk_start(cached_) + kDeltaChunk;
    leaf_ = pass_.batch.ancestry.first + row;
    const int end = pass_.batch.rows[row].position + 1;
    int cached = end;
    for (int entry = leaf_; entry >= 0 && cached > 0; entry = pass_.batch.ancestry.parents[entry]) --cached;
    enter(cached, end);
  }

  const Recurrence& pass_;
  int index_;
  int layer_;
  SequenceRows run_;
  std::uint64_t leaves_ = 0;  // a bit for each node whose path is still to come
  int node_ = 0;
  int leaf_ = -1;   // the path's last Ancestry entry, or -1 for settled tokens
  int cached_ = 0;  // the positions of the path's first new token, of this chunk, and after the path
  int start_ = 0;
  int end_ = 0;
  bool restarts_ = false;
};

}  // namespace forerun
