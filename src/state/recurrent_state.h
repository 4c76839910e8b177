#pragma once

#include "base/bf16.h"
#include "state/batch.h"
#include "state/delta_chunk.h"

// The sizes of a recurrent layer, and the layout of its state. Gated DeltaNet is the general case. Mamba-2
// leaves out a term, and a short convolution has no heads.
namespace forerun {

static_assert(kBlockTokens % kDeltaChunk == 0, "a snapshot must have no open chunk");

HOST_DEVICE inline int chunk_start(int position) { return position - position % kDeltaChunk; }

struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;  // consecutive ones share a query and a key
  int key_width = 0;
  int value_width = 0;
  int taps = 0;  // kernel size of the causal conv1d
  // Mamba-2's C, B and x are the queries, keys and values, without L2 norms. See also DeltaChunk::erases.
  bool is_mamba = false;
  int plain_channels = 0;  // raw inputs that belong to no head

  bool operator==(const DeltaShape&) const = default;

  HOST_DEVICE int keys() const { return key_heads * key_width; }
  HOST_DEVICE int values() const { return value_heads * value_width; }
  // A token's *raw* inputs are its queries, keys and values.
  HOST_DEVICE int channels() const { return 2 * keys() + values() + plain_channels; }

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
  // Element i of a head among the mixed inputs.
  HOST_DEVICE static float mixed_element(const float* head, int i) {
#ifdef __CUDA_ARCH__
    return to_float(reinterpret_cast<const Bf16*>(head)[i]);
#else
    return head[i];
#endif
  }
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

// The states of all slots, in the recurrent layers of one shape. Each is the state after the slot's cached
// tokens, and undefined while there are none.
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

  // Where a row's mixed inputs go, and its raw inputs if they must wait for the commit.
  struct Targets {
    float* mixed;
    float* raw;
  };
  HOST_DEVICE Targets targets(const SequenceRows& run, int row) const {
    if (is_settled(run)) return {mixed.row<float>(row), nullptr};
    const int entry = batch.ancestry.first + row;
    return {pending_mixed(first_layer, entry), pending_raw(first_layer, entry)};
  }

  // The raw inputs of a row and of the tokens before it, newest first. Null past the filter or the sequence's
  // start.
  template <int Taps>
  HOST_DEVICE void list_tokens(const SequenceRows& run, int row, const float* (&tokens)[Taps]) const {
    const Ancestry& ancestry = batch.ancestry;
    const int position = batch.rows[row].position;
    const int known = lesser(cache.shape.taps, position + 1);
    for (int back = 0, entry = ancestry.first + row; back < Taps; ++back) {
      tokens[back] = nullptr;
      if (back >= known) continue;
      if (entry < 0) {
        tokens[back] = cache.of_slot(run.slot, first_layer) + cache.shape.ring_at(position - back);
        continue;
      }
      tokens[back] =
          entry >= ancestry.first ? raw.row<float>(entry - ancestry.first) : pending_raw(first_layer, entry);
      entry = !is_settled(run) ? ancestry.parents[entry] : row - back > run.first_row ? entry - 1 : -1;
    }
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
