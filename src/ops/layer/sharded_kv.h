#pragma once

#include <cmath>

#include "ops/row_math.h"
#include "ops/speculate/sample.h"
#include "state/kv_shard.h"

// The ops of decode context parallelism. Each rank runs the usual attention on its KvShard, and the ranks
// merge their results by log-sum-exp (LSE).
namespace forerun {

// Translates a batch to the shard's sequences: a row's position becomes that of its last key here. A row
// without any sees a key of zeros, and its result is dropped. One item is a row and a near key, or a run.
struct ShardBatchOp {
  Batch batch;
  KvShard shard;
  Batch own;
  DeviceSpan<int> key_counts;  // by row

  int items() const { return greater(batch.rows.size * kNearKeys, batch.runs.size); }

  HOST_DEVICE void operator()(int i) const {
    if (i < batch.runs.size) {
      own.runs[i] = batch.runs[i];
      own.runs[i].cached = shard.keys_before(batch.runs[i].cached);
      own.runs[i].is_prefill = false;  // a GPU's kernels expect a chunk's positions to be consecutive
    }
    const int row = i / kNearKeys;
    const int back = i % kNearKeys;
    if (row >= batch.rows.size) return;
    const Row whole = batch.rows[row];
    const int keys = whole.run < 0 ? 0 : shard.keys_before(whole.position + 1);
    const int cell = back < keys ? cell_at(row, (keys - 1 - back) * shard.count + shard.rank)
                     : back == 0 ? shard.zero_cell()
                                 : -1;
    own.near_cells[row][kNearKeys - 1 - back] = cell;
    if (back > 0) return;
    key_counts[row] = keys;
    own.rows[row] = whole.run < 0 ? whole
                                  : Row{whole.token, greater(keys - 1, 0),
                                        shard.owns(whole.position) ? cell : shard.unread_cell(), whole.run};
  }

  // The shard's cell of the key that `row` sees at one of the shard's positions.
  HOST_DEVICE int cell_at(int row, int position) const {
    const SequenceRows& run = batch.runs[batch.rows[row].run];
    const DeviceSpan<int> blocks = batch.blocks[run.slot];
    const int near = position - batch.rows[row].position + kNearKeys - 1;
    int index = position;  // no key lies before its position
    while (near >= 0 && cell_of(blocks, index) != batch.near_cells[row][near]) ++index;
    return index == position ? cell_of(blocks, index) / shard.count
                             : shard.node_cell(run.slot, index - run.cached);
  }
};

// A vector for each head of each row: side by side in a row as in GQA, or head after head as in MLA.
struct HeadVectors {
  Matrix matrix;
  int heads;
  int width;
  bool are_side_by_side;

  HOST_DEVICE int rows() const { return are_side_by_side ? matrix.rows : matrix.rows / heads; }
  HOST_DEVICE int row_of(int head, int row) const { return are_side_by_side ? row : head * rows() + row; }
  HOST_DEVICE int col_of(int head) const { return are_side_by_side ? head * width : 0; }
};

// Joins each row's queries from all ranks. One item is a row of `gathered`.
struct JoinQueriesOp {
  Matrix gathered;  // [rank][row]
  int cols;         // of one rank
  Matrix out;

  int items() const { return gathered.rows; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    for (int i = team.rank(); i < cols; i += team.size())
      store(out, item % out.rows, item / out.rows * cols + i, load(gathered, item, i));
  }
};

// A rank's results for the other ranks: a row for each head and token, which ends with its LSE as a float.
struct Partials {
  Matrix matrix;

  static int stride_for(int width) { return round_up(width, 8) + 8; }
  HOST_DEVICE float& log_sum(int row) const {
    return reinterpret_cast<float*>(static_cast<char*>(matrix.data) + (row + 1) * matrix.row_bytes())[-1];
  }
};

// One item is a head and a row.
struct PackPartialsOp {
  HeadVectors results;
  const float* log_sums;
  DeviceSpan<int> key_counts;  // by row
  Partials out;

  int items() const { return results.heads * results.rows(); }
  bool runs_in_warps() const { return true; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int head = item / results.rows();
    const int row = item % results.rows();
    const bool has_keys = key_counts[row] > 0;
    for (int i = team.rank(); i < results.width; i += team.size())
      store(out.matrix, item, i,
            has_keys ? load(results.matrix, results.row_of(head, row), results.col_of(head) + i) : 0);
    if (team.rank() == 0) out.log_sum(item) = has_keys ? log_sums[item] : -INFINITY;
  }
};

// Adds up the ranks' results in their order, each weighted by its share of the softmax. One item is a head
// and a row.
struct MergePartialsOp {
  Partials partials;  // [rank][head][row]
  int ranks;
  HeadVectors out;

  int items() const { return out.heads * out.rows(); }
  bool runs_in_warps() const { return true; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int count = out.heads * out.rows();
    float top = -INFINITY;
    for (int rank = 0; rank < ranks; ++rank) top = fmaxf(top, partials.log_sum(rank * count + item));
    if (top == -INFINITY) return;  // a padding row
    constexpr int kAtOnce = 8;     // columns that share the weights' exponentials
    const int head = item / out.rows();
    for (int first = team.rank(); first < out.width; first += kAtOnce * team.size()) {
      const int cols = lesser(ceil_div(out.width - first, team.size()), kAtOnce + 0);
      float sums[kAtOnce] = {};
      float total = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const float weight = expf(partials.log_sum(rank * count + item) - top);
        total += weight;
        FORERUN_UNROLL
        for (int i = 0; i < kAtOnce; ++i)
          sums[i] +=
              i < cols ? weight * load(partials.matrix, rank * count + item, first + i * team.size()) : 0;
      }
      FORERUN_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (i < cols)
          store(out.matrix, out.row_of(head, item % out.rows()), out.col_of(head) + first + i * team.size(),
                sums[i] / total);
      }
    }
  }
};

// Sparse attention: of the keys that this rank's indexer has selected, keeps those that are among the top k
// of all ranks'. Ties go to the lower rank, and then to the older key. One item is a row.
struct KeepBestOfAllRanksOp {
  static constexpr bool kIsBookkeeping = true;  // MlaAttentionOp reads `counts` before it waits

  Matrix scores;  // [rank][row], as in IndexerTopKOp::best_scores
  KvShard shard;
  DeviceTable<int> candidates;
  DeviceTable<int> selected;
  DeviceSpan<int> counts;  // by row

  int items() const { return counts.size; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const int top_k = candidates.width;
    const ThreadRange own(team, top_k);
    const auto key_at = [&](int rank, int i) {
      return static_cast<std::uint32_t>(argmax_key(scores.row<float>(rank * counts.size + row)[i], 0) >> 32);
    };
    // The keys of the ranks below `ranks` that are at least `least`.
    const auto count_from = [&](std::uint64_t least, int ranks) {
      std::uint64_t count = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        for (int i = team.rank(); i < top_k; i += team.size()) count += key_at(rank, i) >= least ? 1 : 0;
      }
      std::uint64_t total = 0;
      team.sum_before(count, total);
      return static_cast<int>(total);
    };
    std::uint64_t last = 0;  // the k-th best key, found bit by bit
    for (std::uint64_t bit = 1U << 31; bit > 0; bit /= 2)
      last |= count_from(last | bit, shard.count) >= top_k ? bit : 0;
    const int earlier_ties = count_from(last, shard.rank) - count_from(last + 1, shard.rank);
    const bool takes_all = last == argmax_key(-INFINITY, 0) >> 32;  // the ties are then only padding
    const int ties = takes_all ? 0 : greater(top_k - count_from(last + 1, shard.count) - earlier_ties, 0);

    std::uint64_t found = 0;  // the better keys in the upper half, and the ties in the lower
    for (int i = own.first; i < own.end; ++i)
      found += key_at(shard.rank, i) > last ? std::uint64_t{1} << 32 : key_at(shard.rank, i) == last ? 1 : 0;
    std::uint64_t all = 0;
    const std::uint64_t before = team.sum_before(found, all);
    const auto kept_of = [ties](std::uint64_t both) {
      return static_cast<int>(both >> 32) + lesser(static_cast<int>(both & 0xffffffffU), ties);
    };
    int place = kept_of(before);
    for (int i = own.first, tie = static_cast<int>(before & 0xffffffffU); i < own.end; ++i) {
      if (key_at(shard.rank, i) > last || (key_at(shard.rank, i) == last && tie++ < ties))
        selected[row][place++] = candidates[row][i];
    }
    if (team.rank() != 0) return;
    counts[row] = kept_of(all);
    if (kept_of(all) == 0) selected[row][0] = shard.zero_cell();
  }
};

}  // namespace forerun
