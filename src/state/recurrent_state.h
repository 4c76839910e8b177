#pragma once

#include "state/batch.h"
#include "state/delta_chunk.h"

// The sizes of a Gated DeltaNet layer, and the layout of its recurrent state.
namespace forerun {

static_assert(kBlockTokens % kDeltaChunk == 0, "a snapshot must have no open chunk");

HOST_DEVICE inline int chunk_start(int position) { return position - position % kDeltaChunk; }

struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;  // consecutive ones share a query and a key
  int key_width = 0;
  int value_width = 0;
  int taps = 0;  // kernel size of the causal conv1d

  HOST_DEVICE int keys() const { return key_heads * key_width; }
  HOST_DEVICE int values() const { return value_heads * value_width; }
  // A token's *raw* inputs are its queries, keys and values.
  HOST_DEVICE int channels() const { return 2 * keys() + values(); }

  // Its *mixed* inputs are the keys and values after the convolution, each head's DeltaToken::factors, and
  // the queries. Heads are padded with zeros. CUDA keeps a head in bf16, in the first half of its floats.
  HOST_DEVICE int key_stride() const { return round_up(key_width, 16); }
  HOST_DEVICE int value_stride() const { return round_up(value_width, int{kStripCols}); }
  HOST_DEVICE int key_at(int key_head) const { return key_head * key_stride(); }
  HOST_DEVICE int value_at(int head) const { return key_at(key_heads) + head * value_stride(); }
  HOST_DEVICE int factors_at(int head) const { return value_at(value_heads) + 2 * head; }
  HOST_DEVICE int query_at(int key_head) const {
    return round_up(factors_at(value_heads), 32) + key_at(key_head);
  }
  HOST_DEVICE int mixed_floats() const { return query_at(key_heads); }
  HOST_DEVICE int key_head_of(int head) const { return head / (value_heads / key_heads); }

  // A layer's state has three parts:
  // - all heads' matrices, after the last whole chunk;
  // - the *open chunk*: the mixed inputs of the later tokens, without their queries;
  // - the conv state: a ring of the last tokens' raw inputs.
  HOST_DEVICE int matrix_at(int head) const { return head * key_stride() * value_stride(); }
  HOST_DEVICE int open_chunk_at(int position) const {
    return matrix_at(value_heads) + position % kDeltaChunk * query_at(0);
  }
  HOST_DEVICE int ring_at(int position) const {
    return open_chunk_at(kDeltaChunk - 1) + position % (taps - 1) * channels();
  }
  HOST_DEVICE int state_floats() const { return round_up(ring_at(0) + (taps - 1) * channels(), kStrideUnit); }
};

// The recurrent states of all slots. Each is the state after the slot's cached tokens, and undefined while
// there are none.
struct RecurrentCache {
  DeltaShape shape;
  int layers = 0;
  int slots = 0;
  Matrix states;                               // a row for each slot, and then for each snapshot
  DeviceTable<SnapshotPoint> snapshot_points;  // by slot

  HOST_DEVICE float* of_slot(int slot, int layer) const {
    return states.row<float>(slot) + layer * shape.state_floats();
  }
  HOST_DEVICE float* of_snapshot(int snapshot, int layer) const { return of_slot(slots + snapshot, layer); }
};

// The recurrent layers' view of a forward pass, or of the commit after verification. Rows that are sure to be
// accepted are *settled*: they update the state at once. Other rows leave it alone, and their inputs wait in
// `pending` for the commit.
struct Recurrence {
  struct Inputs {
    const float* mixed;
    const float* raw;
  };

  RecurrentCache cache;
  int first_layer;
  int layers;
  Batch batch;
  Matrix pending;  // a row for each layer and Ancestry entry: mixed, then raw inputs
  Matrix raw;      // this and `mixed` hold one layer's inputs, by batch row
  Matrix mixed;
  DeviceSpan<Outcome> outcomes;  // only in a commit

  HOST_DEVICE bool is_commit() const { return outcomes.data != nullptr; }
  HOST_DEVICE bool is_settled(const SequenceRows& run) const {
    return run.is_prefill || (run.rows == 1 && !batch.ancestry.is_drafters);
  }
  HOST_DEVICE float* pending_mixed(int layer, int entry) const {
    return pending.row<float>(layer * (pending.rows / cache.layers) + entry);
  }
  HOST_DEVICE float* pending_raw(int layer, int entry) const {
    return pending_mixed(layer, entry) + cache.shape.mixed_floats();
  }

  // How many of a run's tokens update its state now. inputs_of() gives the inputs of each.
  HOST_DEVICE int settling(int run) const {
    if (is_settled(batch.runs[run])) return is_commit() ? 0 : batch.runs[run].rows;
    return is_commit() ? outcomes[run].count : 0;
  }
  HOST_DEVICE Inputs inputs_of(int layer, int run, int token) const {
    const int first = batch.runs[run].first_row;
    if (!is_commit()) return {mixed.row<float>(first + token), raw.row<float>(first + token)};
    const int entry = first + outcomes[run].path[token];
    return {pending_mixed(layer, entry), pending_raw(layer, entry)};
  }
  HOST_DEVICE DeviceSpan<SnapshotPoint> snapshot_points_of(const SequenceRows& run) const {
    return run.is_prefill ? cache.snapshot_points[run.slot] : DeviceSpan<SnapshotPoint>{};
  }
};

}  // namespace forerun
