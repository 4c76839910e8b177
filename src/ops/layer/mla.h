#pragma once

#include "ops/row_math.h"
#include "ops/speculate/sample.h"
#include "ops/team.h"
#include "state/kv_shard.h"

// The ops of multi-head latent attention (MLA), in its absorbed form. All heads share one cached vector per
// token, which is their key and, up to kv_lora_rank, their value. Per-head matrices are laid out [head][row],
// so that each head's weights are one group of a grouped matmul.
namespace forerun {

struct MlaShape {
  int heads = 0;
  int kv_lora_rank = 0;
  int nope_dim = 0;  // qk_nope_head_dim
  int rope_dim = 0;  // qk_rope_head_dim
  int v_dim = 0;
  bool interleaved_rope = true;  // RoPE pairs adjacent elements, not the two halves
  // The sparse-attention indexer, which chooses each row's keys. All 0 without one.
  int index_heads = 0;
  int index_head_dim = 0;
  int index_top_k = 0;
  bool interleaved_index_rope = false;

  // A cell is the latent vector, the rotated key and the indexer's key, with zeros between.
  HOST_DEVICE int rope_offset() const { return round_up(kv_lora_rank, kStrideUnit); }
  HOST_DEVICE int key_width() const { return rope_offset() + round_up(rope_dim, kStrideUnit / 2); }
  HOST_DEVICE int cell_width() const { return round_up(key_width() + index_head_dim, kStrideUnit); }
};

// Applies RoPE to the first `width` values of at(element), and calls put(element, value) with the results.
HOST_DEVICE void rotate_pairs(auto& team, const float* rotation, int width, bool adjacent, auto at,
                              auto put) {
  const int half = width / 2;
  for (int pair = team.rank(); pair < half; pair += team.size()) {
    const int first = adjacent ? 2 * pair : pair;
    const int second = adjacent ? first + 1 : pair + half;
    const float a = at(first);
    const float b = at(second);
    put(first, a * rotation[pair] - b * rotation[half + pair]);
    put(second, b * rotation[pair] + a * rotation[half + pair]);
  }
}

// Gives the cell of the token at a position, as one row sees it.
class TokenCells {
 public:
  HOST_DEVICE TokenCells(const Batch& batch, int row)
      : first_near_(batch.rows[row].position - kNearKeys + 1),
        near_(batch.near_cells[row].data),
        blocks_(batch.blocks[batch.runs[batch.rows[row].run].slot].data) {}

  HOST_DEVICE int operator()(int position) const {
    const bool is_near = position >= first_near_;
    const int found = *(is_near ? near_ + (position - first_near_) : blocks_ + position / kBlockTokens);
    return is_near ? found : found * kBlockTokens + position % kBlockTokens;
  }

 private:
  int first_near_;
  const int* near_;
  const int* blocks_;
};

HOST_DEVICE inline int cell_at(const Batch& batch, int row, int position) {
  return TokenCells(batch, row)(position);
}

// Where a layer keeps its *entries*, which an indexer ranks. Each stands for an aligned group of ratio()
// tokens, and the group's last token makes it.
struct EntryMap {
  int log_ratio = 0;
  // Empty if an entry lies in the cell of its last token. Otherwise entries are *compressed*: they are keys
  // themselves, and outlive the sliding window in cells of their own. These are the block tables for those.
  DeviceTable<int> blocks;
  int first_stored = 0;
  // Siblings in a tree make different entries. A node that is not at the index of its position keeps its
  // entry in this cell plus the number of its own, until the commit.
  int first_of_nodes = 0;

  HOST_DEVICE bool are_compressed() const { return blocks.data != nullptr; }
  HOST_DEVICE int ratio() const { return 1 << log_ratio; }
  HOST_DEVICE int seen_at(int position) const { return (position + 1) >> log_ratio; }
  HOST_DEVICE bool ends_group(int position) const { return ((position + 1) & (ratio() - 1)) == 0; }
  // A group that spans blocks has its entry in the last of them.
  HOST_DEVICE int per_block() const { return greater(kBlockTokens >> log_ratio, 1); }

  // The final cell of the entry whose last token is at `position`.
  HOST_DEVICE int stored_cell(int slot, int position) const {
    return first_stored + blocks[slot][position / kBlockTokens] * per_block() +
           (position % kBlockTokens >> log_ratio);
  }

  // An entry's cell, as `row` sees it.
  HOST_DEVICE int cell(const Batch& batch, int row, int entry) const {
    const int last = ((entry + 1) << log_ratio) - 1;
    if (!are_compressed()) return cell_at(batch, row, last);
    const int slot = batch.runs[batch.rows[row].run].slot;
    if (last > batch.rows[row].position - kNearKeys) {
      const int own = cell_at(batch, row, last);
      if (own != cell_of(batch.blocks[slot], last)) return first_of_nodes + own;
    }
    return stored_cell(slot, last);
  }
};

// Writes a token's MLA cell: the normed latent, the RoPE key and the indexer's key. One item is a row.
struct MlaStoreOp {
  static constexpr bool kReadsAhead = true;
  static constexpr float kEpsilon = 1e-6F;  // of the latent norms, whatever the config says

  MlaShape shape;
  DeviceSpan<Row> rows;
  Matrix rotations;
  Matrix keys;  // the latent vector before its norm, and the key to rotate
  const float* scale;
  const float* shift;  // may be null
  Matrix index_keys;   // before their layer norm
  const float* index_scale;
  const float* index_bias;
  DeviceTable<Bf16> cells;

  int items() const { return rows.size; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    if (rows[row].run < 0) return;
    Bf16* cell = cells[rows[row].cell].data;
    const float* key = keys.row<float>(row);
    team.prefetch(scale, shape.kv_lora_rank);
    team.await_inputs();
    const float factor = inverse_rms(team, key, shape.kv_lora_rank, 0, kEpsilon);
    map_range(
        team, 0, shape.kv_lora_rank,
        [&](int i) { return key[i] * factor * scale[i] + (shift != nullptr ? shift[i] : 0); },
        [&](int i, float value) { cell[i] = to_bf16(value); });
    rotate_pairs(
        team, rotations.row<float>(row), shape.rope_dim, shape.interleaved_rope,
        [&](int i) { return key[shape.kv_lora_rank + i]; },
        [&](int i, float value) { cell[shape.rope_offset() + i] = to_bf16(value); });
    if (shape.index_heads == 0) return;

    const float* index = index_keys.row<float>(row);
    float mean = 0;
    for (int i = team.rank(); i < shape.index_head_dim; i += team.size()) mean += index[i];
    mean = team.sum(mean) / static_cast<float>(shape.index_head_dim);
    const float spread = inverse_rms(team, index, shape.index_head_dim, mean, kEpsilon);
    const auto normed = [&](int i) { return (index[i] - mean) * spread * index_scale[i] + index_bias[i]; };
    const auto put = [&](int i, float value) { cell[shape.key_width() + i] = to_bf16(value); };
    rotate_pairs(team, rotations.row<float>(row), shape.rope_dim, shape.interleaved_index_rope, normed, put);
    for (int i = shape.rope_dim + team.rank(); i < shape.index_head_dim; i += team.size()) put(i, normed(i));
  }
};

// Splits a query into its non-RoPE part and its RoPE part, which it rotates. One item is a head and a row.
struct MlaSplitQueryOp {
  MlaShape shape;
  Matrix rotations;
  Matrix projected;
  Matrix plain;    // gets the non-RoPE part, the input of the absorbed key matmul
  Matrix queries;  // gets the rotated part, where a cell has the rotated key

  int items() const { return shape.heads * projected.rows; }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item % projected.rows;
    const float* query =
        projected.row<float>(row) + item / projected.rows * (shape.nope_dim + shape.rope_dim);
    map_range(
        team, 0, shape.nope_dim, [&](int i) { return query[i]; },
        [&](int i, float value) { store(plain, item, i, value); });
    rotate_pairs(
        team, rotations.row<float>(row), shape.rope_dim, shape.interleaved_rope,
        [&](int i) { return query[shape.nope_dim + i]; },
        [&](int i, float value) { queries.row<float>(item)[shape.rope_offset() + i] = value; });
  }
};

// The two ops above as one, which saves a GPU a kernel in a small batch.
struct MlaPrepareOp {
  static constexpr bool kReadsAhead = true;

  MlaStoreOp store;
  MlaSplitQueryOp split;

  int items() const { return store.items() + split.items(); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    if (item < store.rows.size) return store(team, item);
    team.await_inputs();
    split(team, item - store.rows.size);
  }
};

// Transposes [group][row] to rows with their groups side by side. One item is a Piece of `out`.
struct ConcatGroupsOp {
  Matrix groups;
  Matrix out;

  int items() const { return Piece::count(out); }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    for (int group = first / groups.cols, start = group * groups.cols; start < end;
         ++group, start += groups.cols) {
      const float* own = groups.row<float>(group * out.rows + row);
      map_range(
          team, greater(first, start), lesser(end, start + groups.cols),
          [&](int col) { return own[col - start]; },
          [&](int col, float value) { store(out, row, col, value); });
    }
  }
};

// Causal MLA over the cached latents. A row's keys are the indexer's selection or else all compressed
// entries, and then a run of tokens up to its own.
struct MlaAttentionOp {
  Batch batch;
  DeviceTable<Bf16> cells;
  Matrix queries;  // fp32, laid out like the start of a cell
  float scale;
  Matrix out;  // activations: the weighted sum of the cells' first out.cols elements
  // The indexer's cells, for rows with more than selected.width candidates. Empty without an indexer.
  DeviceTable<int> selected;
  int window = 0;                // as in KvLayer
  const float* sinks = nullptr;  // attention sinks: by head, the score of one more key whose value is zero
  void* scratch = nullptr;       // Backend::attention_scratch_bytes()
  int max_length = 0;            // of a row's list of keys
  EntryMap entries;
  // If set, the valid entries of `selected` for each row. A row with none reads entry 0, a dummy key.
  const int* selected_counts = nullptr;
  float* log_sums = nullptr;  // as in AttentionOp

  HOST_DEVICE int heads() const { return queries.rows / batch.rows.size; }
};

// One row's list of keys: `listed` selected keys or compressed entries, and then its tokens from
// `first_token` on.
struct MlaKeys {
  const MlaAttentionOp& op;
  int row;
  TokenCells tokens;
  bool are_selected;
  int listed;
  int first_token;
  int count;

  HOST_DEVICE MlaKeys(const MlaAttentionOp& given, int index) : op(given), row(index), tokens(op.batch, row) {
    const Row own = op.batch.rows[row];
    const bool are_compressed = op.entries.are_compressed();
    // What an indexer may select from: compressed entries, or else the tokens of whole groups.
    const int candidates = op.entries.seen_at(own.position) << (are_compressed ? 0 : op.entries.log_ratio);
    are_selected = op.selected.width > 0 && candidates > op.selected.width;
    listed = are_selected ? op.selected.width : are_compressed ? candidates : 0;
    first_token = are_selected && !are_compressed ? candidates
                  : op.window > 0                 ? greater(own.window_end() + 1 - op.window, 0)
                                                  : 0;
    if (op.selected_counts != nullptr) {
      are_selected = true;
      listed = greater(op.selected_counts[row], 1);
      first_token = own.position + 1;
    }
    count = listed + own.position + 1 - first_token;
  }

  HOST_DEVICE int cell(int i) const {
    if (i >= listed) return tokens(first_token + i - listed);
    return are_selected ? op.selected[row][i] : op.entries.cell(op.batch, row, i);
  }
};

// Like MoveKvOp, for MLA: copies each accepted node's cell to the index of its position, in ascending order.
// One item is a layer and a sequence.
struct MlaMoveKvOp {
  static constexpr bool kIsBookkeeping = true;

  Batch batch;
  DeviceSpan<Outcome> outcomes;
  DeviceTable<Bf16> cells;  // of all layers
  int layers;
  std::int64_t layer_size;
  EntryMap entries;  // if compressed, the op moves the entries that the nodes have made instead
  KvShard shard = {};

  int items() const { return layers * batch.runs.size; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const SequenceRows run = batch.runs[item % batch.runs.size];
    const Outcome& outcome = outcomes[item % batch.runs.size];
    const DeviceTable<Bf16> layer{cells.data + item / batch.runs.size * layer_size, cells.width};
    const auto move = [&](int from, int to) {
      for (int i = team.rank(); i < cells.width; i += team.size()) layer[to][i] = layer[from][i];
    };
    if (!entries.are_compressed()) return shard.for_each_cell_move(batch, run, outcome, move);
    for_each_move(outcome.path, outcome.count, [&](int node, int depth) {
      if (!entries.ends_group(run.cached + depth)) return;
      move(entries.first_of_nodes + cell_of(batch.blocks[run.slot], run.cached + node),
           entries.stored_cell(run.slot, run.cached + depth));
    });
  }
};

}  // namespace forerun
