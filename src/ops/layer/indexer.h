#pragma once

#include "ops/layer/mla.h"

// The indexer of DeepSeek sparse attention (DSA). Every row that sees more than index_top_k entries, tree
// nodes included, gets its own list of the best. In DeepSeek-V3.2 every token is an entry.
namespace forerun {

// Applies RoPE to the indexer's queries in place. One item is a row and a head.
struct IndexerRopeOp {
  MlaShape shape;
  Matrix rotations;
  Matrix queries;
  int first_rotated = 0;  // of a head's elements

  int items() const { return queries.rows * shape.index_heads; }
  bool runs_in_warps() const { return items() >= kManyItems; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int row = item / shape.index_heads;
    float* query = queries.row<float>(row) + item % shape.index_heads * shape.index_head_dim + first_rotated;
    rotate_pairs(
        team, rotations.row<float>(row), shape.rope_dim, shape.interleaved_index_rope,
        [&](int i) { return query[i]; }, [&](int i, float value) { query[i] = value; });
  }
};

// Scores every key of each row, and selects the top-k.
struct IndexerTopKOp {
  MlaShape shape;
  Batch batch;
  Matrix queries;
  Matrix weights;  // a weight for each row and head
  DeviceTable<Bf16> cells;
  DeviceTable<float> scores;  // scratch, with the stride of a matrix
  // Gets the cells, oldest first: those of compressed entries, or else those of all tokens of each entry.
  DeviceTable<int> selected;
  EntryMap entries;
  // For a KvShard, whose rows have `key_counts` keys. Every row then gets a selection, however few keys it
  // has. `best_scores` gets their scores, and then minus infinity.
  const int* key_counts = nullptr;
  Matrix best_scores;

  HOST_DEVICE int keys_to_rank(int row) const {
    if (key_counts != nullptr) return key_counts[row];
    const Row own = batch.rows[row];
    const int seen = entries.seen_at(own.position);
    return own.run >= 0 && seen > shape.index_top_k ? seen : 0;
  }
  HOST_DEVICE const Bf16* key(int row, int entry) const {
    return cells[entries.cell(batch, row, entry)].data + shape.key_width();
  }
  HOST_DEVICE void select(int row, int place, int entry) const {
    if (entries.are_compressed()) {
      selected[row][place] = entries.cell(batch, row, entry);
      return;
    }
    for (int i = 0, ratio = entries.ratio(); i < ratio; ++i)
      selected[row][place * ratio + i] = cell_at(batch, row, entry * ratio + i);
  }

  // Leaves out the constant factors, which do not change the ranking.
  float score(int row, int entry) const {
    const Bf16* elements = key(row, entry);
    float sum = 0;
    for (int head = 0; head < shape.index_heads; ++head) {
      const float* query = queries.row<float>(row) + head * shape.index_head_dim;
      float product = 0;
      for (int i = 0; i < shape.index_head_dim; ++i) product += query[i] * to_float(elements[i]);
      sum += weights.row<float>(row)[head] * greater(product, 0.0F);
    }
    return sum;
  }
};

// Ranks keys by score for find_threshold(). Ties go to the older key.
struct KeyOrder {
  const float* values;
  int size;

  HOST_DEVICE static bool may_reach(float, std::uint64_t) { return true; }
  HOST_DEVICE static std::uint64_t mass(float) { return 1; }
  HOST_DEVICE static std::uint64_t key(float score, int position) { return ~argmax_key(score, position); }
  HOST_DEVICE std::uint64_t key(int position) const { return key(values[position], position); }
};

// Writes a row's top-k cells to op.selected, once op.scores is filled.
HOST_DEVICE void keep_best_keys(auto& team, const IndexerTopKOp& op, int row, Histogram& shared) {
  const KeyOrder order{op.scores[row].data, op.keys_to_rank(row)};
  const int top_k = op.shape.index_top_k;
  float* best_scores = op.key_counts != nullptr ? op.best_scores.row<float>(row) : nullptr;
  for (int i = order.size + team.rank(); i < top_k && best_scores != nullptr; i += team.size())
    best_scores[i] = -INFINITY;
  if (order.size == 0) return;
  const std::uint64_t last = order.size > top_k
                                 ? find_threshold(team, order, kLastKey, {.top_k = top_k}, shared)
                                 : ~std::uint64_t{0};
  const ThreadRange range(team, order.size);
  std::uint64_t own = 0;
  for (int key = range.first; key < range.end; ++key) own += order.key(key) <= last ? 1 : 0;
  std::uint64_t total = 0;
  auto place = static_cast<int>(team.sum_before(own, total));
  for (int key = range.first; key < range.end; ++key) {
    if (order.key(key) > last) continue;
    if (best_scores != nullptr) best_scores[place] = order.values[key];
    op.select(row, place++, key);
  }
}

}  // namespace forerun
